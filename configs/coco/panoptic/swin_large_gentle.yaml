# A starting point for `tune` on a CPU. On a GPU its grouping loses time.
# No score has been measured on the official weights, and this method can cost much accuracy.
_BASE_: swin_large.yaml
MODEL:
  TOKEN_ADAPTER:
    METHOD: adaptive
    STAGE: 3
    L_B: 15
    L_M: 3
    ENCODER_R: 0.3
