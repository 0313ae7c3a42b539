"""The part of a ready ONNX file that has fixed shapes: from the canvas to n candidates."""

from __future__ import annotations

from torch import nn

CHOSEN = "top_scores", "top_classes", "top_boxes", "top_masks", "top_labels"


class Core(nn.Module):
    """Returns the raw outputs, and then the candidates, best first, with boxes as shares."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
