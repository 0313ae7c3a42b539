_BASE_: vit_large.yaml
MODEL:
  TOKEN_ADAPTER:
    METHOD: paper
    L_B: 14
    L_M: 10
    R_H: 0.3
    R_W: 0.35
    RP_H: 0.95
    RP_W: 0.9
