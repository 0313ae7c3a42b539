_BASE_: vit_large.yaml
MODEL:
  TOKEN_ADAPTER:
    METHOD: paper
    L_B: 0
    L_M: 24
    R_H: 0.3
    R_W: 0.3
    RP_H: 0.9
    RP_W: 0.95
