# For a GPU: half precision and no reduction, chosen by counted launches and traffic (docs/gpu.md).
# It has not been timed on a GPU, and its accuracy has not been measured on the official weights.
_BASE_: swin_large.yaml
MODEL:
  PRECISION: fp16
