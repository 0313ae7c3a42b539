# What a ready ONNX file says of itself. They are not for a user to set.
MODEL:
  ONNX: {TASKS: [], THRESHOLD: 0.5, SETTING: ""}
