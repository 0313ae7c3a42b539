_BASE_: swin_large.yaml
MODEL:
  TOKEN_ADAPTER:
    METHOD: paper
    STAGE: 1
    L_B: 0
    L_M: 2
    R_H: 0.3
    R_W: 0.3
    RP_H: 0.9
    RP_W: 1.0
