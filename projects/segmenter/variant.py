"""Translating the `variant.yml` that comes with an official checkpoint into config keys."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from token_adapter.errors import InputError

_NORMALISATION = {  # mean and deviation, on the scale of 0 to 255
    "vit": ([127.5] * 3, [127.5] * 3),
    "deit": ([123.68, 116.28, 103.53], [58.4, 57.12, 57.38]),
}
_DATASETS = {  # our name, and the short and long side if they do not follow the window
    "ade20k": ("token_adapter_ade20k_val", None),
    "pascal_context": ("token_adapter_pascal_context_val", (520, 4160)),
    "cityscapes": ("token_adapter_cityscapes_val", (1024, 2048)),
}


def translate_variant(variant: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return dotted config keys. The weights are the `checkpoint.pth` beside the file."""
    try:
        net, data, windows = (variant[f"{part}_kwargs"] for part in ("net", "dataset", "inference"))
        mean, deviation = _NORMALISATION[data["normalization"]]
        dataset, sides = _DATASETS.get(data["dataset"], ("", None))
        short, long = sides or (windows["im_size"], 4 * windows["im_size"])
        is_linear = "linear" in net["decoder"]["name"]
        segmenter = {
            "IMAGE_SIZE": net["image_size"],
            "PATCH_SIZE": net["patch_size"],
            "WIDTH": net["d_model"],
            "DEPTH": net["n_layers"],
            "HEADS": net["n_heads"],
            "DISTILLED": net.get("distilled", False),
            "DECODER": "linear" if is_linear else "mask",
            "DECODER_DEPTH": 0 if is_linear else net["decoder"]["n_layers"],
            "WINDOW_SIZE": windows["window_size"],
            "WINDOW_STRIDE": windows["window_stride"],
        }
        return {
            "MODEL.META_ARCHITECTURE": "TokenAdapterSegmenter",
            "MODEL.WEIGHTS": str(path.with_name("checkpoint.pth")),
            "MODEL.PIXEL_MEAN": mean,
            "MODEL.PIXEL_STD": deviation,
            "MODEL.SEM_SEG_HEAD.NUM_CLASSES": net["n_cls"],
            "MODEL.SEGMENTER": segmenter,
            "INPUT": {"FORMAT": "RGB", "MIN_SIZE_TEST": short, "MAX_SIZE_TEST": long},
            "DATASETS.TEST": [dataset] if dataset else [],
        }
    except KeyError as error:
        raise InputError(f"{path}: the entry or value {error} is missing or unknown") from error
