# A square of 560, with most of its rows and columns on the boxes. docs/sam.md has its score.
_BASE_: vit_base.yaml
INPUT:
  SCALE_TEST: 0.546875
  ZOOM: true
