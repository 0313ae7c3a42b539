# A backbone alone, with ImageNet weights, for `visualize`, `compare` and `tune`.
_BASE_: ../coco/instance/swin_large.yaml
MODEL:
  WEIGHTS: ""
  BACKBONE:
    WEIGHTS: microsoft/swin-base-patch4-window7-224@20d6c26ef6455d36c0a78671d787c5da57513d4b
  SWIN:
    EMBED_DIM: 128
    NUM_HEADS: [4, 8, 16, 32]
    WINDOW_SIZE: 7
    PRETRAIN_IMG_SIZE: 224
INPUT:
  MIN_SIZE_TEST: 448
  MAX_SIZE_TEST: 672
