# The keys that Token Adapter adds. docs/config.md describes them.
MODEL:
  CLASSES: []
  IGNORED_WEIGHTS: []
  PRECISION: fp32
  CALIBRATION: ""
  OPS: auto
  COMPILE: false
  CUDA_GRAPHS: false
  TUNED: {VERDICT: "", DIGEST: ""}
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
  # What is marked `main` is in Detectron2's main branch, and not in 0.6.
  ROI_BOX_HEAD:  # main
    USE_FED_LOSS: false
    USE_SIGMOID_CE: false
    FED_LOSS_FREQ_WEIGHT_POWER: 0.5
    FED_LOSS_NUM_CLASSES: 50
FLOAT32_PRECISION: ""  # main
SOLVER:  # main
  BASE_LR_END: 0.0
  NUM_DECAYS: 3
  RESCALE_INTERVAL: false
INPUT:
  SCALE_TEST: 1.0
  ZOOM: false
TEST:
  IMS_PER_BATCH: 0
  MAX_IMAGES: 0
  PAD_MULTIPLE: 0
DATALOADER:
  CACHE_FEATURES: false
  REPEAT_SQRT: true  # main
DATASETS:
  CLASS_MAP: []
  CLASS_ORDER: ""
  TRAIN_FILES: {IMAGES: "", INSTANCES: "", PANOPTIC: "", PANOPTIC_MASKS: ""}
  TEST_FILES: {IMAGES: "", INSTANCES: "", PANOPTIC: "", PANOPTIC_MASKS: ""}
