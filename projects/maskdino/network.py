"""MaskDINO's parts put together, up to the raw outputs."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor, nn

from token_adapter.errors import InputError
from token_adapter.projects.maskdino.decoder import NOT_THE_ORIGINALS_HEAD, Decoder, Prediction
from token_adapter.projects.maskdino.pixel_decoder import PixelDecoder


class Head(nn.Module):
    is_one_graph = True  # it reads nothing back from the device

    def __init__(self, pixel_decoder: PixelDecoder, predictor: Decoder) -> None:
        super().__init__()
        self.pixel_decoder = pixel_decoder
        self.predictor = predictor

    def forward(
        self, features: Mapping[str, Tensor], mask: object = None, targets: object = None
    ) -> tuple[Prediction, Tensor]:
        """Return the last layer's prediction and the mask features (B, H / 4, W / 4, M)."""
        if mask is not None or targets is not None:
            raise InputError(NOT_THE_ORIGINALS_HEAD)
        encoded = self.pixel_decoder(features)
        return self.predictor(encoded), encoded.mask_features.float()


class Network(nn.Module):
    """The whole model as a function of tensors."""

    def __init__(self, backbone: nn.Module, head: Head) -> None:
        super().__init__()
        self.backbone = backbone
        self.sem_seg_head = head

    def low_precision_parts(self, precision: str) -> list[nn.Module]:
        """The decoder ranks near-equal scores, so most of it stays in float32."""
        parts: list[nn.Module] = [self.backbone, self.sem_seg_head.pixel_decoder]
        if precision != "int8":
            parts += self.sem_seg_head.predictor.value_projections()
        return parts

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Map normalised (B, 3, H, W) to class logits, boxes and mask logits at stride 4."""
        prediction, features = self.sem_seg_head(self.backbone(images))
        masks = prediction.mask_embeddings @ features.flatten(1, 2).transpose(1, 2)
        return {
            "pred_logits": prediction.logits,
            "pred_boxes": prediction.boxes,
            "pred_masks": masks.unflatten(2, features.shape[1:3]),
        }
