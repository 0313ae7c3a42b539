# Recommended for speed. Its accuracy has not been measured on the official weights.
# Without bfloat16 instructions, MODEL.PRECISION fp16 (GPU) or fp32 (CPU) is faster.
_BASE_: swin_large.yaml
MODEL:
  PRECISION: bf16
  TOKEN_ADAPTER:
    METHOD: adaptive
    STAGE: 3
    L_B: 9
    L_M: 9
    ENCODER_R: 0.5
