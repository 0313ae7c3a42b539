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
    """The backbone takes smaller steps, and norms and tables have little or no decay."""
    require_choice(cfg, "SOLVER.OPTIMIZER", ["ADAMW", "SGD"])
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
    options = [
        {"params": parameters, "lr": solver.BASE_LR * multiplier, "weight_decay": decay}
        for (multiplier, decay), parameters in groups.items()
    ]
    optimizer: torch.optim.Optimizer
    if solver.OPTIMIZER == "SGD":
        optimizer = torch.optim.SGD(options, solver.BASE_LR, solver.MOMENTUM)
    else:  # on a GPU the fused form would unscale AMP's gradients only after they were clipped
        optimizer = torch.optim.AdamW(options, fused=cfg.MODEL.DEVICE == "cpu" or None)

    clip = solver.CLIP_GRADIENTS
    if not clip.ENABLED or clip.CLIP_VALUE <= 0:
        return optimizer
    if clip.CLIP_TYPE != "full_model":
        return maybe_add_gradient_clipping(cfg, optimizer)
    trained = [parameter for parameters in groups.values() for parameter in parameters]

    def clip_together(*_: object) -> None:
        nn.utils.clip_grad_norm_(trained, clip.CLIP_VALUE, clip.NORM_TYPE)

    optimizer.register_step_pre_hook(clip_together)
    return optimizer
