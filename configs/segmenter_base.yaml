# What the Segmenter models share. MODEL.SEGMENTER defaults to ViT-L/16 with the mask decoder.
VERSION: 2
MODEL:
  META_ARCHITECTURE: TokenAdapterSegmenter
  PIXEL_MEAN: [127.5, 127.5, 127.5]
  PIXEL_STD: [127.5, 127.5, 127.5]
INPUT:
  FORMAT: RGB
