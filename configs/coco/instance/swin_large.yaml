# Unreduced. Published: mask AP 52.3, box AP 59.0.
_BASE_: ../base.yaml
MODEL:
  WEIGHTS: https://github.com/IDEA-Research/detrex-storage/releases/download/maskdino-v0.1.0/maskdino_swinl_50ep_300q_hid2048_3sd1_instance_maskenhanced_mask52.3ap_box59.0ap.pth
  SEM_SEG_HEAD:
    NUM_CLASSES: 80
  MaskDINO:
    INITIALIZE_BOX_TYPE: bitmask
    TEST:
      SEMANTIC_ON: false
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
INPUT:
  DATASET_MAPPER_NAME: coco_instance_lsj
