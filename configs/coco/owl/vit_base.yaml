# OWL-ViT B/32, prompted with the dataset's class names. Photos are stretched to a square.
VERSION: 2
MODEL:
  META_ARCHITECTURE: TokenAdapterOwl
  WEIGHTS: google/owlvit-base-patch32@cbc355fb364588351c5d51c7f74465e8e7ec6f72
  PIXEL_MEAN: [122.7709383, 116.7460125, 104.09373615]
  PIXEL_STD: [68.5005327, 66.6321579, 70.32316305]
DATASETS:
  TEST: [coco_2017_val]
INPUT:
  FORMAT: RGB
  MAX_SIZE_TEST: 768
