# For the official checkpoint without mask-enhanced boxes. Published: mask AP 52.1, box AP 58.3.
# Its tensors have the same names and shapes as swin_large's, so only the file's name tells them apart.
_BASE_: swin_large.yaml
MODEL:
  WEIGHTS: https://github.com/IDEA-Research/detrex-storage/releases/download/maskdino-v0.1.0/maskdino_swinl_50ep_300q_hid2048_3sd1_instance_mask52.1ap_box58.3ap.pth
  MaskDINO:
    INITIALIZE_BOX_TYPE: "no"
