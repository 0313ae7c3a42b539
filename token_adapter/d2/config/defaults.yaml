# Keys of configs and datasets. docs/config.md describes them.
MODEL:
  CLASSES: []
  # From here on, what Detectron2's main branch has and 0.6 lacks
  ROI_BOX_HEAD:
    USE_FED_LOSS: false
    USE_SIGMOID_CE: false
    FED_LOSS_FREQ_WEIGHT_POWER: 0.5
    FED_LOSS_NUM_CLASSES: 50
FLOAT32_PRECISION: ""
DATALOADER:
  REPEAT_SQRT: true
SOLVER:
  BASE_LR_END: 0.0
  NUM_DECAYS: 3
  RESCALE_INTERVAL: false
DATASETS:
  CLASS_ORDER: things_first  # ours
