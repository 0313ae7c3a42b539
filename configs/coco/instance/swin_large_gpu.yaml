# For a GPU: half precision, CUDA graphs and no reduction. docs/gpu.md has the timings.
# Its accuracy has not been measured on the official weights.
_BASE_: swin_large.yaml
MODEL:
  PRECISION: fp16
  CUDA_GRAPHS: true
