"""The kinds of backbone. Nothing else asks which kind one is.

How a block of each kind runs on fewer tokens is its view's business: `swin`, `vit` and `mixed`.
"""

from __future__ import annotations

from typing import NamedTuple


class Layout(NamedTuple):
    name: str
    most_stages: int  # with one, a span's stage is ignored
    is_tapped: bool  # whether models usually read features between the blocks of a stage

    def place(self, stage: int) -> int:
        """Return the index of the stack that a span of `stage` lies in."""
        return stage - 1 if self.most_stages > 1 else 0

    def describe(self, stage: int) -> str:
        return f"stage {stage}" if self.most_stages > 1 else "the ViT"


STAGED = Layout("staged windows", most_stages=4, is_tapped=False)
GLOBAL = Layout("global", most_stages=1, is_tapped=True)
MIXED = Layout("windowed and global", most_stages=1, is_tapped=True)
