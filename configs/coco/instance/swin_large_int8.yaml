# For an x86 CPU: int8, with all the tokens. docs/precision.md has int8's scores on other
# trained models. It has not been measured on the official weights.
_BASE_: swin_large.yaml
MODEL:
  DEVICE: cpu
  PRECISION: int8
