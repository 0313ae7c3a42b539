"""Runs any YAML config under Detectron2's own tools/benchmark.py.

python tools/benchmark.py --task eval --config-file configs/benchmark.py \
    yaml=configs/coco/instance/swin_large.yaml MODEL.TOKEN_ADAPTER.L_M=3
"""

from detectron2.config import LazyCall
from omegaconf import OmegaConf

from token_adapter.d2.engine.benchmark_script import (
    build_benchmark_loader,
    build_benchmark_model,
    configured_device,
)

OmegaConf.register_new_resolver("token_adapter_device", configured_device, replace=True)

# The script keeps only dictionaries from this file, but its command line can add any key.
_sections = ("MODEL", "INPUT", "DATASETS", "DATALOADER", "TEST")
_arguments = {name: f"${{oc.select:{name},null}}" for name in ("yaml", *_sections)}

model = LazyCall(build_benchmark_model)(**_arguments)
dataloader = {"test": LazyCall(build_benchmark_loader)(**_arguments)}
train = {
    "device": "${token_adapter_device:${oc.select:yaml,null},${oc.select:MODEL.DEVICE,null}}",
    "init_checkpoint": "",  # the model arrives with its weights loaded and checked
}
