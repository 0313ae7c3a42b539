# Recommended for speed on any x86 CPU: the reduction of swin_large_fast, in int8.
# Its accuracy has not been measured on the official weights.
_BASE_: swin_large_fast.yaml
MODEL:
  DEVICE: cpu
  PRECISION: int8
