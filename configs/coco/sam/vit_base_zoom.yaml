# A square of 608, with most of its rows and columns on the boxes. docs/sam.md has its score.
_BASE_: vit_base.yaml
INPUT:
  SCALE_TEST: 0.59375
  ZOOM: true
