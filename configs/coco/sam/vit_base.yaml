# SAM ViT-B, prompted with the labelled boxes or, on other photos, with OWL-ViT's.
VERSION: 2
MODEL:
  META_ARCHITECTURE: TokenAdapterSam
  WEIGHTS: facebook/sam-vit-base@70c1a07f894ebb5b307fd9eaaee97b9dfc16068f
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
DATASETS:
  TEST: [coco_2017_val]
INPUT:
  FORMAT: RGB
  MAX_SIZE_TEST: 1024
