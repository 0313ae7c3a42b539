# Segmenter with ViT-L/16, unreduced. Published: mIoU 79.1.
_BASE_: ../segmenter_base.yaml
MODEL:
  # This link is reported dead (rstrudel/segmenter, issue 74): set WEIGHTS to a copy.
  WEIGHTS: https://www.rocq.inria.fr/cluster-willow/rstrudel/segmenter/checkpoints/cityscapes/seg_large_mask/checkpoint.pth
  SEM_SEG_HEAD:
    NUM_CLASSES: 19
  SEGMENTER:
    IMAGE_SIZE: [768, 768]
    WINDOW_SIZE: 768
    WINDOW_STRIDE: 512
    DECODER_DEPTH: 1
INPUT:
  MIN_SIZE_TEST: 1024
  MAX_SIZE_TEST: 2048
DATASETS:
  TEST: [token_adapter_cityscapes_val]
