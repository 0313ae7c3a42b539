"""OWL-ViT's way of resizing a photo, and of wording a class."""

from __future__ import annotations

from detectron2.config import CfgNode

from token_adapter.d2.checkpoint.preprocessing import Normalisation
from token_adapter.d2.modeling.classes import model_classes
from token_adapter.d2.modeling.inputs import PatchInputs
from token_adapter.errors import InputError

CLIP = Normalisation(
    [122.7709383, 116.7460125, 104.09373615], [68.5005327, 66.6321579, 70.32316305]
)


class OwlInputs(PatchInputs):
    patch_key, mode, paddings = "MODEL.OWL.PATCH_SIZE", "bicubic", (False,)
    normalisation, usual_side = CLIP, 768


def class_prompts(cfg: CfgNode) -> list[str]:
    template = cfg.MODEL.OWL.PROMPT
    if "{}" not in template:
        raise InputError(f"MODEL.OWL.PROMPT needs {{}} where the name goes, got {template!r}")
    return [template.replace("{}", name) for name in model_classes(cfg).names]
