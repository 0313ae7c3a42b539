# A starting point for `tune` on a CPU with bfloat16 instructions. On a GPU its grouping loses time.
# No score has been measured on the official weights, and this method can cost much accuracy.
_BASE_: swin_large.yaml
MODEL:
  PRECISION: bf16
  TOKEN_ADAPTER:
    METHOD: adaptive
    STAGE: 3
    L_B: 9
    L_M: 9
    ENCODER_R: 0.5
