"""Telling by its tensors' names what a checkpoint is, so that a refusal can say the way out."""

from __future__ import annotations

import re
from collections.abc import Collection

# MaskDINO and Mask2Former call their lateral layers adapter_1 and so on.
_ADAPTER = re.compile(r"(?i)(\b|_)lora(\b|_)|base_layer\.|adapter(?!_\d)")
_AS_FOLDER = "load it into its model, call save_pretrained, and name that folder"
_CONVERTED = (
    "For Meta's own weights name their copy on the model hub, such as facebook/{}. Convert your "
    "own with transformers' convert_{}_to_hf.py, and name the folder that it writes"
)
# The first that fits any name counts.
_KINDS = {
    r"^image_encoder\.trunk\.": "It is a SAM 2 checkpoint of Meta's code. "
    + _CONVERTED.format("sam2.1-hiera-tiny", "sam2"),
    r"^image_encoder\.blocks\.": "It is a SAM checkpoint of Meta's code. "
    + _CONVERTED.format("sam-vit-base", "sam"),
    r"^vision_encoder\.": f"It is the state dict of transformers' SAM: {_AS_FOLDER}",
    r"^owlvit\.": f"It is the state dict of transformers' OWL-ViT: {_AS_FOLDER}",
    r"predictor\.transformer_cross_attention_layers\.|^transformer_module\.": "It is a Mask2Former "
    "or OneFormer checkpoint, and we do not have that model: call token_adapter.apply on it in "
    "its own code",
    r"^sem_seg_head\.predictor\.decoder\.": "It is a MaskDINO checkpoint: use the config that it "
    "was trained with",
    r"^decoder\.(cls_emb|head\.)": "It is a Segmenter checkpoint: name the variant.yml beside it "
    "as the config",
    r"^roi_heads\.": "It is an R-CNN checkpoint of Detectron2: use the config that it was "
    "trained with",
    r"^(decode|bbox|roi|panoptic)_head\.": "It is a checkpoint of MMDetection or MMSegmentation, "
    "whose models we do not have",
    r"^(swin\.|vit\.)?(patch_embed|embeddings)\.": "It is a backbone without a head, for "
    "MODEL.BACKBONE.WEIGHTS in a config with that backbone",
}


def adapter_advice(names: Collection[str]) -> str | None:
    if not any(map(_ADAPTER.search, names)):
        return None
    return (
        "It holds an adapter. Merge LoRA into the weights first, as peft's merge_and_unload() "
        "does; an adapter that adds layers needs its own code"
    )


def what_it_is(names: Collection[str]) -> str | None:
    found = (text for kind, text in _KINDS.items() if any(re.search(kind, n) for n in names))
    return adapter_advice(names) or next(found, None)
