# Fewer tokens, in fp32.
_BASE_: vit_base.yaml
MODEL:
  TOKEN_ADAPTER:
    METHOD: adaptive
    L_B: 0
    L_M: 12
    R_H: 0.35
    R_W: 0.35
