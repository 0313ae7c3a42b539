# Published figures. Those of the reduced settings are from Su, Fei and Luo (ECCV 2024), those of
# the unreduced models (L_M 0) from MaskDINO's and Segmenter's own tables. The paper gives no im/s
# for those.
instance:
  config: coco/instance/swin_large
  ratios: &swin {R_H: 0.3, R_W: 0.3, RP_H: 0.9, RP_W: 1.0}
  columns: [STAGE, L_B, L_M, mask AP, box AP, im/s]
  settings:
    - [3, 0, 0, 52.3, 59.0]
    - [1, 1, 1, 49.23, 55.10, 6.31]
    - [1, 0, 2, 40.66, 45.43, 6.61]
    - [2, 1, 1, 49.05, 54.74, 6.22]
    - [2, 0, 2, 42.86, 47.61, 6.41]
    - [3, 15, 3, 51.42, 57.48, 6.96]
    - [3, 0, 18, 31.34, 34.43, 9.78]
    - [4, 1, 1, 52.34, 58.74, 6.19]
    - [4, 0, 2, 52.26, 58.72, 6.32]
panoptic:
  config: coco/panoptic/swin_large
  ratios: *swin
  columns: [STAGE, L_B, L_M, PQ, mask AP, box AP, mIoU, im/s]
  settings:
    - [3, 0, 0, 58.3, 50.6, 56.2, 67.5]
    - [1, 1, 1, 55.91, 47.66, 52.83, 65.31, 6.31]
    - [1, 0, 2, 46.99, 39.02, 43.10, 56.34, 6.61]
    - [2, 1, 1, 56.03, 47.59, 52.61, 66.05, 6.22]
    - [2, 0, 2, 51.12, 41.76, 45.71, 60.95, 6.41]
    - [3, 15, 3, 57.57, 49.69, 55.04, 66.92, 6.96]
    - [3, 0, 18, 39.94, 29.44, 31.81, 47.67, 9.78]
    - [4, 1, 1, 58.42, 50.54, 58.74, 67.32, 6.19]  # this box AP, as printed, repeats the instance model's
    - [4, 0, 2, 58.17, 50.50, 56.19, 67.33, 6.32]
ade20k:
  config: ade20k/vit_large
  ratios: {R_H: 0.3, R_W: 0.3, RP_H: 0.9, RP_W: 0.95}
  columns: [L_B, L_M, mIoU, im/s]
  settings: [[0, 0, 51.8], [13, 11, 52.02, 15.09], [0, 24, 45.73, 24.41]]
pascal_context:
  config: pascal_context/vit_large
  ratios: {R_H: 0.4, R_W: 0.55, RP_H: 0.6, RP_W: 0.65}
  columns: [L_B, L_M, mIoU, im/s]
  settings: [[0, 0, 58.1], [15, 9, 57.87, 34.53], [0, 24, 47.80, 63.34]]
cityscapes:
  config: cityscapes/vit_large
  ratios: {R_H: 0.3, R_W: 0.35, RP_H: 0.95, RP_W: 0.9}
  columns: [L_B, L_M, mIoU, im/s]
  settings: [[0, 0, 79.1], [14, 10, 78.48, 10.2], [0, 24, 72.08, 19.38]]
# MaskDINO's settings on the sample model, for which nothing is published. The im/s are Swin-L's.
sample:
  config: sample/panoptic
  ratios: *swin
  columns: [STAGE, L_B, L_M, im/s]
  settings:
    - [3, 0, 0]
    - [1, 1, 1, 6.31]
    - [1, 0, 2, 6.61]
    - [2, 1, 1, 6.22]
    - [2, 0, 2, 6.41]
    - [3, 15, 3, 6.96]
    - [3, 0, 18, 9.78]
    - [4, 1, 1, 6.19]
    - [4, 0, 2, 6.32]
