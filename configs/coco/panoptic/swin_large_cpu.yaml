# A starting point for `tune` on an x86 CPU: the reduction of swin_large_fast, in int8.
# No score has been measured on the official weights, and this method can cost much accuracy.
_BASE_: swin_large_fast.yaml
MODEL:
  DEVICE: cpu
  PRECISION: int8
