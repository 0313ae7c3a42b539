"""ImageNet weights for a backbone: from the model hub, a folder or a file."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from torch import Tensor

from token_adapter.d2.checkpoints.files import read_checkpoint
from token_adapter.d2.checkpoints.locating import locate
from token_adapter.errors import InputError

KEY = "MODEL.BACKBONE.WEIGHTS"

_FOLDER_FILES = ("model.safetensors", "pytorch_model.bin")
# From the names in transformers' files to the official ones, applied in this order.
_RENAMES = {
    r"^(swin|backbone)\.": "",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.norm": "patch_embed.norm",
    r"^encoder\.": "",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.self": "attn",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}
_CLASSIFIER_ONLY = re.compile(r"^(head|classifier|fc|stem\.fc)\.|attn_mask$")


def read_backbone_weights(source: str) -> dict[str, Tensor]:
    return official_backbone_names(read_checkpoint(_find(source))["model"])


def official_backbone_names(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename an ImageNet classifier's tensors as our backbones name them."""
    renamed, is_swin = {}, any(re.search(r"layers\.\d+\.blocks", key) for key in weights)
    renames = _RENAMES | {r"^(layernorm|norm)\.": "norm3." if is_swin else "norm."}
    for key, tensor in weights.items():
        for pattern, replacement in renames.items():
            key = re.sub(pattern, replacement, key)
        if not _CLASSIFIER_ONLY.search(key):
            renamed[key] = tensor
    for key in [key for key in renamed if ".attn.query." in key]:
        parts = [key.replace("query", name) for name in ("query", "key", "value")]
        if renamed.keys() >= {*parts}:
            renamed[key.replace("query", "qkv")] = torch.cat([renamed.pop(part) for part in parts])
    # A classifier has no norms on the outputs of its stages. They start with no scale or shift.
    if is_swin and "patch_embed.proj.weight" in renamed:
        width = len(renamed["patch_embed.proj.weight"])
        for stage in range(3):
            renamed.setdefault(f"norm{stage}.weight", torch.ones(width * 2**stage))
            renamed.setdefault(f"norm{stage}.bias", torch.zeros(width * 2**stage))
    return renamed


def _find(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        for name in _FOLDER_FILES:
            if (path / name).is_file():
                return path / name
        raise InputError(f"{KEY}: the folder {source} has no {' or '.join(_FOLDER_FILES)}")
    if path.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        return locate(source, KEY)
    try:
        return Path(hf_hub_download(source, _FOLDER_FILES[0]))
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise InputError(
            f"cannot get {source} from the model hub ({type(error).__name__}). Put its "
            f"{_FOLDER_FILES[0]} in a folder and add `{KEY} that/folder` to the command"
        ) from error
