"""`measure.peers` builds networks, so it lives beside them now."""

from token_adapter.projects.maskdino.peers import (
    ENCODER_LEVELS,
    ORIGINAL_OP,
    SWIN_LARGE,
    Passes,
    deformable_passes,
    swin_passes,
)

__all__ = [
    "ENCODER_LEVELS",
    "ORIGINAL_OP",
    "SWIN_LARGE",
    "Passes",
    "deformable_passes",
    "swin_passes",
]
