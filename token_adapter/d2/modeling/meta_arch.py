"""What the commands need from a model, beyond Detectron2's `forward`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import ImageList
from torch import Tensor, nn

from token_adapter.d2.modeling.hook import attach
from token_adapter.d2.modeling.inputs import InputMaker
from token_adapter.d2.modeling.ready import Ready
from token_adapter.d2.modeling.result import Pending, instances_of
from token_adapter.errors import InputError
from token_adapter.io.digest import PACKAGE
from token_adapter.ops.transfer import is_host, to_device
from token_adapter.reduction.zoom import Zoom

OBJECT_TASKS = "instance", "detection", "prompted"


class MetaArch(nn.Module, ABC):
    """Subclasses also have a `backbone` and a `sem_seg_head`.

    An input is Detectron2's dict of `image`, `height` and `width`. These may be there too:

    - `scale`: the image is this share of its usual size, as `scaled` makes it.
    - `original`: the photo itself, (H, W, 3), for a model that resizes it several times.
    - `prompts`: for the task `prompted`, Instances with `gt_boxes` and `gt_classes`.
    - `features`: the backbone's stored output, in training or from `embedding`.
    """

    classes: Any  # the `ModelClasses` that `load_model` gives it
    pixel_mean: Tensor
    pixel_std: Tensor
    size_divisibility: int
    unused_weights: tuple[str, ...] = ()  # prefixes of keys that official checkpoints hold in vain
    input_maker: type[InputMaker] = InputMaker
    borrows_blocks = False  # its backbone is another library's, whose blocks all get the tuned ops
    loads_own_weights = False  # MODEL.WEIGHTS is a hub model or a folder, which building it loads
    pretrained_keys: tuple[str, ...] = ()  # all the keys that name such models
    has_unused_weights = False  # that a step of training may leave without a gradient
    is_sealed = False  # it only predicts: it has no features, and results have the photo's size
    runs_batches = False  # inputs of one padded size share a pass
    open_vocabulary = False  # it takes any classes, by their names
    usual_threshold = 0.5  # the lowest score of an instance that is worth showing

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        self.prepare = self.input_maker(cfg)
        for name, values in {"mean": cfg.MODEL.PIXEL_MEAN, "std": cfg.MODEL.PIXEL_STD}.items():
            self.register_buffer(f"pixel_{name}", torch.tensor(values).float().view(3, 1, 1), False)
        self.pad_multiple = cfg.TEST.PAD_MULTIPLE
        if self.pad_multiple < 0:
            raise InputError(f"TEST.PAD_MULTIPLE must be 0 (off) or more, got {self.pad_multiple}")
        self.register_forward_pre_hook(_refuse_tracing)
        self.register_forward_pre_hook(_at_test_scale)
        self.build(cfg)
        attach(self, cfg)  # here, so that Detectron2's own `build_model` gets the setting too

    @abstractmethod
    def build(self, cfg: CfgNode) -> None:
        """Make the modules, unreduced and in float32."""

    def set_input_scale(self, scale: float) -> None:
        self.prepare = self.prepare.at_scale(scale)

    @classmethod
    def tasks(cls, cfg: CfgNode) -> list[str]:
        """Say what the model predicts: `instance`, `panoptic`, `semantic`, or one of these.

        `detection` is instances without masks, and `prompted` is one mask per given box.
        """
        return ["instance"]

    @classmethod
    def translate_config(cls, values: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
        """Turn a file of the model's original code into config keys. Any other stays as it is."""
        return values

    @classmethod
    def adopt_config(cls, cfg: CfgNode) -> None:
        """If `cfg` names the model's original classes, make it name ours."""

    @classmethod
    def trained_keys(cls, cfg: CfgNode) -> list[str]:
        """List the model's own config keys that its weights depend on, though no shape shows it."""
        return []

    @classmethod
    def check_training(cls, cfg: CfgNode) -> None:
        """Refuse a config whose recipe the model does not have."""
        raise InputError(f"{cfg.MODEL.META_ARCHITECTURE} cannot be trained here")

    @classmethod
    def benchmarked(cls, cfg: CfgNode) -> tuple[str, int]:
        """Return the scope, `backbone` or `model`, and the input's side of published timings."""
        return "model", cls.usual_side(cfg)

    @classmethod
    def usual_side(cls, cfg: CfgNode) -> int:
        """Return the side of a square input such as the network sees in evaluation."""
        return cfg.INPUT.MIN_SIZE_TEST

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @abstractmethod
    def network(self) -> nn.Module:
        """Return the model from normalised images to raw outputs. The weights are shared."""

    @abstractmethod
    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """Return the backbone's features (B, C, h, w) on which the feature error is measured."""

    @abstractmethod
    def launch(self, batch: list[dict[str, Any]], threshold: float | None) -> list[Pending]:
        """Queue the network and its post-processing, without reading anything back from the device.

        The inputs have one `padded_size` or, unless the model `runs_batches`, there is only one.
        A `threshold` asks for the objects worth showing. Without it, all that are scored come back.
        """

    @torch.no_grad()
    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        """Return Detectron2's `instances`, on the device. A model with other tasks overrides it."""
        batches = [[item] for item in batched_inputs]
        if self.runs_batches:
            batches = [list(group) for _, group in groupby(batched_inputs, self.padded_size)]
        return [
            {"instances": instances_of(pending.tensors, self.output_size(item))}
            for batch in batches
            for item, pending in zip(batch, self.launch(batch, None), strict=True)
        ]

    def padded_size(self, item: dict[str, Any]) -> tuple[int, int]:
        multiple = self.padded_multiple
        height, width = (-(-side // multiple) * multiple for side in item["image"].shape[1:])
        return height, width

    @property
    def is_asynchronous(self) -> bool:
        """Whether the host is free while the network runs."""
        return not is_host(self.device)

    def embedding(self, item: dict[str, Any]) -> dict[str, Tensor] | None:
        """Return the `features` that serve any prompts on this input, if there are such."""
        return None

    def zoom_of(self, item: dict[str, Any]) -> Zoom | None:
        """Return how `preprocess` resamples this input, under `INPUT.ZOOM`."""
        return None

    def importance(self, item: dict[str, Any]) -> Tensor:
        """Run on one input, and map how much of the result depends on each cell, 0 or more.

        The map (h, w) has any resolution, and covers the padded image of `preprocess`.
        """
        raise InputError(f"{type(self).__name__} does not say what in its output is important")

    def ready(self) -> Ready:
        """Return the form in which it goes into an ONNX file that takes any photo."""
        raise InputError(f"{type(self).__name__} has no ready form: try --scope backbone")

    def scaled(self, item: dict[str, Any], scale: float) -> dict[str, Any]:
        """Return the input with a smaller image. The result keeps its size."""
        return self.prepare.scaled(item, scale)

    def normalise(self, image: Tensor) -> Tensor:
        if self.pixel_mean.dtype != torch.float32:
            raise InputError(
                f"the whole model was cast to {self.pixel_mean.dtype}, but some layers need "
                "float32: set MODEL.PRECISION in its config instead"
            )
        return (to_device(image, self.device) - self.pixel_mean) / self.pixel_std

    def preprocess(self, batched_inputs: list[dict[str, Any]]) -> ImageList:
        images = [self.normalise(item["image"]) for item in batched_inputs]
        return ImageList.from_tensors(images, self.padded_multiple)

    @property
    def padded_multiple(self) -> int:
        """`TEST.PAD_MULTIPLE` counts too: few sizes mean few compiled graphs."""
        further = 1 if self.training else max(1, self.pad_multiple)
        return math.lcm(max(1, self.size_divisibility), further)

    @staticmethod
    def output_size(item: dict[str, Any]) -> tuple[int, int]:
        return item.get("height", item["image"].shape[1]), item.get("width", item["image"].shape[2])


def _refuse_tracing(model: MetaArch, arguments: tuple[Any, ...]) -> None:
    """This is `torch.jit.trace`. Counting FLOPs traces too, but never runs the trace."""
    if torch.jit.is_tracing() and torch.jit._trace._trace_module_map is not None:
        raise InputError(
            "a trace would hold for one photo only: `token-adapter export` writes an ONNX file "
            "for photos of any size"
        )


def _at_test_scale(model: MetaArch, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Make `INPUT.SCALE_TEST` hold for inputs from Detectron2's own loaders too."""
    if model.training or model.prepare.scale == 1 or not arguments:
        return None
    return ([model.prepare.at_test_scale(item) for item in arguments[0]],)


def architecture(cfg: CfgNode) -> type[MetaArch]:
    """Return the class that describes the config's model. Foreign ones get the defaults."""
    own_architectures()
    name = cfg.MODEL.META_ARCHITECTURE
    if name not in META_ARCH_REGISTRY:
        raise InputError(f"unknown MODEL.META_ARCHITECTURE {name!r}")
    registered = META_ARCH_REGISTRY.get(name)
    is_ours = isinstance(registered, type) and issubclass(registered, MetaArch)
    return registered if is_ours else MetaArch


def predicted_tasks(cfg: CfgNode) -> list[str]:
    return architecture(cfg).tasks(cfg)


@cache
def own_architectures() -> list[type[MetaArch]]:
    """Import each project's `meta_arch.py`, which fills Detectron2's registries."""
    for file in sorted(PACKAGE.glob("projects/*/meta_arch.py")):
        import_module(f"token_adapter.projects.{file.parent.name}.meta_arch")
    return MetaArch.__subclasses__()
