# Segmenter with ViT-L/16, unreduced. Published: mIoU 58.1.
_BASE_: ../segmenter_base.yaml
MODEL:
  # This link is reported dead (rstrudel/segmenter, issue 74): set WEIGHTS to a copy.
  WEIGHTS: https://www.rocq.inria.fr/cluster-willow/rstrudel/segmenter/checkpoints/pascal_context/seg_large_mask/checkpoint.pth
  SEM_SEG_HEAD:
    NUM_CLASSES: 60
  SEGMENTER:
    IMAGE_SIZE: [480, 480]
    WINDOW_SIZE: 480
    WINDOW_STRIDE: 320
    DECODER_DEPTH: 2
INPUT:
  MIN_SIZE_TEST: 520
  MAX_SIZE_TEST: 4160
DATASETS:
  TEST: [token_adapter_pascal_context_val]
