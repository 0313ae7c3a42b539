# For speed on a CPU with bfloat16 instructions; swin_large_cpu is faster, and needs none.
# On a GPU its grouping loses time. Its accuracy has not been measured on the official weights.
_BASE_: swin_large.yaml
MODEL:
  PRECISION: bf16
  TOKEN_ADAPTER:
    METHOD: adaptive
    STAGE: 3
    L_B: 9
    L_M: 9
    ENCODER_R: 0.5
