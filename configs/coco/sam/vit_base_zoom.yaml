# A square of 560, with most of its rows and columns on the boxes.
_BASE_: vit_base.yaml
INPUT:
  SCALE_TEST: 0.546875
  ZOOM: true
