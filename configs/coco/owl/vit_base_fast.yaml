# Fewer tokens, in fp32.
_BASE_: vit_base.yaml
MODEL:
  CALIBRATION: token-adapter://coco/owl/vit_base.calibration.safetensors
  TOKEN_ADAPTER:
    METHOD: focus
    L_B: 7
    L_M: 5
    R_H: 0.6
    R_W: 0.6
    SELECTIONS: 2
