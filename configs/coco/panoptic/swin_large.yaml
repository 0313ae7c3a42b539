# Unreduced. Published: PQ 58.3, mask AP 50.6, box AP 56.2, mIoU 67.5.
_BASE_: ../base.yaml
MODEL:
  WEIGHTS: https://github.com/IDEA-Research/detrex-storage/releases/download/maskdino-v0.1.0/maskdino_swinl_50ep_300q_hid2048_3sd1_panoptic_58.3pq.pth
  SEM_SEG_HEAD:
    NUM_CLASSES: 133
  MaskDINO:
    INITIALIZE_BOX_TYPE: "no"
    TEST:
      PANOPTIC_ON: true
      SEMANTIC_ON: true
DATASETS:
  TRAIN: [coco_2017_train_panoptic]
  TEST: [coco_2017_val_panoptic]
INPUT:
  DATASET_MAPPER_NAME: coco_panoptic_lsj
