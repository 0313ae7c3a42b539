# The recipe of head.safetensors.
_BASE_: panoptic.yaml
SEED: 0
OUTPUT_DIR: output/sample
MODEL:
  WEIGHTS: ""
  PRECISION: bf16  # of the cached features; the head trains in float32
  BACKBONE:
    FREEZE_AT: 5
  MaskDINO:
    DN_NUM: 24
    TRAIN_NUM_POINTS: 768
DATALOADER:
  CACHE_FEATURES: true
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.001
  LR_SCHEDULER_NAME: WarmupCosineLR
  MAX_ITER: 4000
  WARMUP_ITERS: 150
  WARMUP_FACTOR: 0.01
  CLIP_GRADIENTS: {CLIP_VALUE: 0.1}
  CHECKPOINT_PERIOD: 1000
TEST:
  EVAL_PERIOD: 1000
