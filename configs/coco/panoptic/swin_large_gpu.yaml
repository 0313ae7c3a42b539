# For a GPU: half precision, CUDA graphs for small batches, and no reduction. See docs/gpu.md.
# Its accuracy has not been measured on the official weights.
_BASE_: swin_large.yaml
MODEL:
  PRECISION: fp16
  CUDA_GRAPHS: true
