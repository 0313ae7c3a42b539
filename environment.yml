name: token-adapter
channels:
  - conda-forge
dependencies:
  - python 3.12.*
  - pytorch 2.10.* cpu*
  - torchvision 0.25.* cpu*
  - detectron2 0.6.* cpu*
  - fvcore 0.1.5.*
  - pycocotools 2.0.*
  - numpy 2.5.*
  - scipy 1.18.*
  - py-opencv 4.13.* headless*
  - psutil 7.*
  - safetensors 0.8.*
  - huggingface_hub 1.*
  - pip
  - setuptools 81.*
  # Tests and checks
  - timm ==1.0.27
  - transformers 5.17.*
  - pytest 9.*
  - pytest-xdist 3.*
  - hypothesis 6.*
  - ruff 0.16.*
  - mypy 1.20.*
  - pip:
      - av==19.1.0
      - pillow-avif-plugin==1.6.0
      - pillow-heif==1.8.1  # later ones would replace the Pillow of conda-forge
      - hotcoco==1.3.0
      - triton==3.6.0; sys_platform == "linux"
      - onnx==1.24.0
      - onnxruntime==1.32.0
      - onnxscript==0.7.2
