# For little loss on a CPU. On a GPU its grouping loses time.
# Its accuracy has not been measured on the official weights.
_BASE_: swin_large.yaml
MODEL:
  TOKEN_ADAPTER:
    METHOD: adaptive
    STAGE: 3
    L_B: 15
    L_M: 3
    ENCODER_R: 0.3
