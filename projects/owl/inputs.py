"""OWL-ViT's way of resizing a photo, and of wording a class."""

from __future__ import annotations

from detectron2.config import CfgNode

from token_adapter.d2.classes import configured_classes
from token_adapter.d2.inputs import PatchInputs
from token_adapter.errors import InputError


class OwlInputs(PatchInputs):
    """Stretches to a square, with no padding."""

    mode = "bicubic"

    def __init__(self, cfg: CfgNode) -> None:
        self.patch = cfg.MODEL.OWL.PATCH_SIZE
        super().__init__(cfg)

    def size_at(self, height: int, width: int, long: int) -> tuple[int, int]:
        return long, long


def class_prompts(cfg: CfgNode) -> list[str]:
    template = cfg.MODEL.OWL.PROMPT
    if "{}" not in template:
        raise InputError(f"MODEL.OWL.PROMPT needs {{}} where the name goes, got {template!r}")
    if not (classes := configured_classes(cfg)):
        raise InputError("name what to find, as in MODEL.CLASSES '[cat, dog]'")
    return [template.replace("{}", category["name"]) for category in classes]
