# A square of 576, with most of its rows and columns on the boxes.
_BASE_: hiera_tiny.yaml
INPUT:
  SCALE_TEST: 0.5625
  ZOOM: true
