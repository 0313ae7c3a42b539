"""MaskDINO's optimiser."""

from __future__ import annotations

from collections import defaultdict

import torch
from detectron2.config import CfgNode
from detectron2.solver.build import maybe_add_gradient_clipping
from torch import nn

from token_adapter.d2.config.overrides import require_choice

_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm2d, nn.SyncBatchNorm)


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """AdamW, with a smaller step for the backbone and little or no decay on norms and tables."""
    require_choice(cfg, "SOLVER.OPTIMIZER", ["ADAMW"])
    solver = cfg.SOLVER
    groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        owner = model.get_submodule(name.rpartition(".")[0])
        decay = solver.WEIGHT_DECAY
        if isinstance(owner, _NORMS):
            decay = solver.WEIGHT_DECAY_NORM
        elif isinstance(owner, nn.Embedding):
            decay = solver.WEIGHT_DECAY_EMBED
        elif name.endswith(("relative_position_bias_table", "absolute_pos_embed")):
            decay = 0.0
        multiplier = solver.BACKBONE_MULTIPLIER if name.startswith("backbone.") else 1.0
        groups[multiplier, decay].append(parameter)
    # On a GPU the fused form would unscale AMP's gradients only after they were clipped.
    optimizer = torch.optim.AdamW(
        [
            {"params": own, "lr": solver.BASE_LR * multiplier, "weight_decay": decay}
            for (multiplier, decay), own in groups.items()
        ],
        fused=cfg.MODEL.DEVICE == "cpu" or None,
    )

    clip = solver.CLIP_GRADIENTS
    if clip.CLIP_TYPE != "full_model":
        return maybe_add_gradient_clipping(cfg, optimizer)
    parameters = [parameter for own in groups.values() for parameter in own]

    def clip_together(*_: object) -> None:
        nn.utils.clip_grad_norm_(parameters, clip.CLIP_VALUE, clip.NORM_TYPE)

    if clip.ENABLED:
        optimizer.register_step_pre_hook(clip_together)
    return optimizer
