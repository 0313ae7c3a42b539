# The keys that Token Adapter adds. docs/config.md describes them.
MODEL:
  PRECISION: fp32
  CALIBRATION: ""
  OPS: auto
  COMPILE: false
  CUDA_GRAPHS: false
  BACKBONE:
    WEIGHTS: ""
  TOKEN_ADAPTER:
    METHOD: paper
    STAGE: 3
    L_B: 0
    L_M: 0
    R_H: 0.3
    R_W: 0.3
    RP_H: 0.9
    RP_W: 1.0
    EJECT_THRESHOLD: 1.0
    RESTORE: fitted
    SELECTIONS: 1
    MORE_SPANS: []
    ENCODER_R: 0.0
INPUT:
  SCALE_TEST: 1.0
TEST:
  MAX_IMAGES: 0
  PAD_MULTIPLE: 0
DATALOADER:
  CACHE_FEATURES: false
DATASETS:
  TRAIN_FILES: {IMAGES: "", INSTANCES: "", PANOPTIC: "", PANOPTIC_MASKS: ""}
  TEST_FILES: {IMAGES: "", INSTANCES: "", PANOPTIC: "", PANOPTIC_MASKS: ""}
