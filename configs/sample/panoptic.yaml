# The sample model: a small MaskDINO head on a frozen Swin-B, for the synthetic scenes.
_BASE_: ../coco/panoptic/swin_large.yaml
MODEL:
  WEIGHTS: token-adapter://sample/head.safetensors
  BACKBONE:
    WEIGHTS: microsoft/swin-base-patch4-window7-224@20d6c26ef6455d36c0a78671d787c5da57513d4b
  SWIN:
    EMBED_DIM: 128
    NUM_HEADS: [4, 8, 16, 32]
    WINDOW_SIZE: 7
    PRETRAIN_IMG_SIZE: 224
  SEM_SEG_HEAD:
    NUM_CLASSES: 10
    TOTAL_NUM_FEATURE_LEVELS: 4
    TRANSFORMER_ENC_LAYERS: 2
    CONVS_DIM: 64
    MASK_DIM: 64
    DIM_FEEDFORWARD: 256
  MaskDINO:
    HIDDEN_DIM: 64
    NHEADS: 4
    DIM_FEEDFORWARD: 512
    DEC_LAYERS: 3
    NUM_OBJECT_QUERIES: 50
DATASETS:
  TRAIN: [token_adapter_sample_train]
  TEST: [token_adapter_sample_val]
INPUT:
  MIN_SIZE_TEST: 192
  MAX_SIZE_TEST: 320
  IMAGE_SIZE: 224
  MIN_SCALE: 0.8
  MAX_SCALE: 1.5
