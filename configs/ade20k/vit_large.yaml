# Segmenter with ViT-L/16, unreduced. Published: mIoU 51.8.
_BASE_: ../segmenter_base.yaml
MODEL:
  # This link is reported dead (rstrudel/segmenter, issue 74): set WEIGHTS to a copy.
  WEIGHTS: https://www.rocq.inria.fr/cluster-willow/rstrudel/segmenter/checkpoints/ade20k/seg_large_mask_640/checkpoint.pth
  SEM_SEG_HEAD:
    NUM_CLASSES: 150
  SEGMENTER:
    IMAGE_SIZE: [640, 640]
    WINDOW_SIZE: 640
    WINDOW_STRIDE: 640
    DECODER_DEPTH: 2
INPUT:
  MIN_SIZE_TEST: 640
  MAX_SIZE_TEST: 2560
DATASETS:
  TEST: [token_adapter_ade20k_val]
