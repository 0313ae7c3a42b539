# SAM 2.1 Hiera-T, prompted with the labelled boxes or, on other photos, with OWL-ViT's.
VERSION: 2
MODEL:
  META_ARCHITECTURE: TokenAdapterSam2
  WEIGHTS: facebook/sam2.1-hiera-tiny@de431c4043854a71d8101e17995dfe596bf101a5
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  SAM:
    PATCH_SIZE: 32
DATASETS:
  TEST: [coco_2017_val]
INPUT:
  FORMAT: RGB
  MAX_SIZE_TEST: 1024
