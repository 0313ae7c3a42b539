"""OWL-ViT's way of resizing a photo, and of wording a class."""

from __future__ import annotations

from detectron2.config import CfgNode

from token_adapter.d2.checkpoint.preprocessing import (
    Normalisation,
    Preprocessing,
    read_preprocessing,
)
from token_adapter.d2.modeling.classes import model_classes
from token_adapter.d2.modeling.inputs import PatchInputs
from token_adapter.errors import InputError

CLIP = Normalisation(
    [122.7709383, 116.7460125, 104.09373615], [68.5005327, 66.6321579, 70.32316305]
)


class OwlInputs(PatchInputs):
    """Stretches to a square, with no padding."""

    mode = "bicubic"

    def __init__(self, cfg: CfgNode) -> None:
        self.patch = cfg.MODEL.OWL.PATCH_SIZE
        super().__init__(cfg)

    def size_at(self, height: int, width: int, long: int) -> tuple[int, int]:
        return long, long


def own_preprocessing(source: str, key: str = "MODEL.WEIGHTS") -> Preprocessing:
    preprocessing = read_preprocessing(source, key, CLIP)
    preprocessing.require("do_resize", True)
    preprocessing.require("do_center_crop", False)
    preprocessing.require("do_pad", False)
    return preprocessing


def own_side(preprocessing: Preprocessing, usual: int) -> int:
    """Return the side of the square that a checkpoint's image processor makes."""
    size = preprocessing.settings.get("size") or usual
    if isinstance(size, dict):
        size = [size.get("height"), size.get("width")]
    side = size[0] if isinstance(size, list) else size
    side = side if isinstance(side, int) else usual
    preprocessing.require("size", side, [side, side], {"height": side, "width": side})
    return side


def class_prompts(cfg: CfgNode) -> list[str]:
    template = cfg.MODEL.OWL.PROMPT
    if "{}" not in template:
        raise InputError(f"MODEL.OWL.PROMPT needs {{}} where the name goes, got {template!r}")
    return [template.replace("{}", name) for name in model_classes(cfg).names]
