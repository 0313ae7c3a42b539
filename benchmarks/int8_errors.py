"""How far int8 moves the tokens of four trained models' last blocks, on 12 COCO photos.

It needs transformers, the hub, and `coco/val2017` in `$DETECTRON2_DATASETS`.
"""

from __future__ import annotations

import os
from pathlib import Path

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

import token_adapter
from benchmarks.saving import save_results

MODELS = {
    "Swin-T": "microsoft/swin-tiny-patch4-window7-224",
    "Swin-B": "microsoft/swin-base-patch4-window7-224",
    "ViT-B": "google/vit-base-patch16-224",
    "DINOv2-S": "facebook/dinov2-small",
}
PHOTOS = 12


class Blocks(nn.Module):
    """One of `MODELS`, up to its last block. `norm` is the final norm that would follow."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(MODELS[name])
        self.norm, self.model.layernorm = self.model.layernorm, nn.Identity()
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).last_hidden_state


def coco_images(name: str, split: str = "val2017", count: int = PHOTOS) -> Tensor:
    """Return the first photos of `split`, as the model takes them, (count, 3, H, W)."""
    paths = sorted(Path(os.environ["DETECTRON2_DATASETS"], "coco", split).iterdir())[:count]
    processor = transformers.AutoImageProcessor.from_pretrained(MODELS[name])
    photos = [Image.open(path).convert("RGB") for path in paths]
    return processor(photos, return_tensors="pt").pixel_values


def token_error(actual: Tensor, expected: Tensor) -> float:
    """Return a token's mean relative error."""
    return round(float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).mean()), 4)


@torch.no_grad()
def main() -> None:
    rows = []
    for name in MODELS:
        blocks, images = Blocks(name), coco_images(name)
        expected = blocks(images)
        token_adapter.apply(blocks.model, precision="int8")
        actual = blocks(images)
        errors = {
            "token_error": token_error(actual, expected),
            "after_final_norm": token_error(blocks.norm(actual), blocks.norm(expected)),
        }
        rows.append({"model": name, "photos": len(images), **errors})
    save_results("int8_errors", rows)


if __name__ == "__main__":
    main()
