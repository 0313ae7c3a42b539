# Segmenter's keys. docs/config.md describes them.
MODEL:
  SEGMENTER:
    IMAGE_SIZE: [640, 640]
    PATCH_SIZE: 16
    WIDTH: 1024
    DEPTH: 24
    HEADS: 16
    DISTILLED: false
    DECODER: mask
    DECODER_DEPTH: 2
    WINDOW_SIZE: 640
    WINDOW_STRIDE: 640
    WINDOW_BATCH: 0
    SCALES: [0.5, 0.75, 1.0, 1.25, 1.5, 1.75]
    KEEP_REDUCED: false
