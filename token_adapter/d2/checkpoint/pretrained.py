"""ImageNet weights for a backbone: from the model hub, a folder or a file."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch
from detectron2.config import CfgNode
from torch import Tensor

from token_adapter.d2.checkpoint.files import read_checkpoint
from token_adapter.d2.checkpoint.locating import locate
from token_adapter.d2.checkpoint.preprocessing import IMAGENET, Normalisation, read_preprocessing
from token_adapter.d2.checkpoint.repository import is_repository, weight_files

BACKBONE_KEY = "MODEL.BACKBONE.WEIGHTS"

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
_TORCHVISION_RESNET = {
    r"^(conv1|bn1)\.": r"stem.\1.",
    **{rf"^layer{stage}\.": f"res{stage + 1}." for stage in range(1, 5)},
    r"\.bn(\d)\.": r".conv\1.norm.",
    r"downsample\.0": "shortcut",
    r"downsample\.1": "shortcut.norm",
}
# The heads of classifying and of masked pre-training, which a backbone is rightly without.
_HEADS = re.compile(
    r"^(head|head_dist|classifier|fc|stem\.fc|pre_logits|pooler|decoder)\.|(attn_mask|mask_token)$"
)


def read_backbone_weights(source: str) -> dict[str, Tensor]:
    """Return the tensors under the names that their files give them."""
    is_folder = is_repository(source)
    files = weight_files(source, BACKBONE_KEY) if is_folder else [locate(source, BACKBONE_KEY)]
    return {key: tensor for file in files for key, tensor in read_checkpoint(file)["model"].items()}


def is_torchvision_resnet(weights: Mapping[str, Tensor]) -> bool:
    return "layer1.0.bn1.weight" in weights


def official_backbone_names(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename an ImageNet classifier's tensors as our backbones name them."""
    renamed, is_swin = {}, any(re.search(r"layers\.\d+\.blocks", key) for key in weights)
    renames = _RENAMES | {r"^(layernorm|norm)\.": "norm3." if is_swin else "norm."}
    if is_torchvision_resnet(weights):
        renames = _TORCHVISION_RESNET
    for key, tensor in weights.items():
        for pattern, replacement in renames.items():
            key = re.sub(pattern, replacement, key)
        if not _HEADS.search(key):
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


def check_backbone_preprocessing(cfg: CfgNode) -> None:
    """Refuse a config that would feed a backbone, with no trained head yet, in another way."""
    source = cfg.MODEL.BACKBONE.WEIGHTS
    if cfg.MODEL.WEIGHTS or not is_repository(source):
        return
    given = Normalisation(cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD)
    preprocessing = read_preprocessing(source, BACKBONE_KEY, IMAGENET)
    is_bgr = preprocessing.settings and cfg.INPUT.FORMAT != "RGB"
    if preprocessing.chosen(given) != given or is_bgr:
        raise preprocessing.contradicted(f"INPUT.FORMAT {cfg.INPUT.FORMAT} {given}")
