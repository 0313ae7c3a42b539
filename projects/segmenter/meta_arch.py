"""Segmenter as a Detectron2 meta-architecture: the only file here that reads a config."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.d2.config.overrides import require_choice
from token_adapter.d2.modeling.meta_arch import MetaArch
from token_adapter.d2.modeling.ready import Ready
from token_adapter.d2.modeling.result import Pending, Result
from token_adapter.errors import InputError
from token_adapter.ops.bands import resized_bands
from token_adapter.projects.boundaries import region_importance
from token_adapter.projects.segmenter.encoder import Vit
from token_adapter.projects.segmenter.export import ReadySegmenter
from token_adapter.projects.segmenter.inputs import SegmenterInputs
from token_adapter.projects.segmenter.network import LinearDecoder, MaskDecoder, Network
from token_adapter.projects.segmenter.sliding import sliding_logits
from token_adapter.projects.segmenter.variant import translate_variant
from token_adapter.setting import Setting

GPU_WINDOW_BATCH = 4  # a CPU gains nothing from more than one


@META_ARCH_REGISTRY.register()
class TokenAdapterSegmenter(MetaArch):
    """Returns class probabilities as `sem_seg`."""

    unused_weights = ("encoder.head.", "encoder.head_dist.")  # ImageNet classifiers
    input_maker = SegmenterInputs

    def build(self, cfg: CfgNode) -> None:
        _check(cfg)
        keys, self.num_classes = cfg.MODEL.SEGMENTER, cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES
        self.encoder = Vit(
            keys.IMAGE_SIZE, keys.PATCH_SIZE, keys.WIDTH, keys.DEPTH, keys.HEADS, keys.DISTILLED
        )
        self.decoder: nn.Module = (
            LinearDecoder(keys.WIDTH, self.num_classes)
            if keys.DECODER == "linear"
            else MaskDecoder(keys.WIDTH, self.num_classes, keys.DECODER_DEPTH)
        )
        self.size_divisibility, self.keep_reduced = keys.PATCH_SIZE, keys.KEEP_REDUCED
        self.window, self.stride = keys.WINDOW_SIZE, keys.WINDOW_STRIDE
        self.window_batch = keys.WINDOW_BATCH
        self.scales = list(keys.SCALES) if cfg.TEST.AUG.ENABLED else []
        self.flip = cfg.TEST.AUG.ENABLED and cfg.TEST.AUG.FLIP

    def low_precision_parts(self, precision: str) -> list[nn.Module]:
        return [self.encoder if precision == "int8" else self]

    def ready(self) -> Ready:
        return ReadySegmenter(self)

    @classmethod
    def trained_keys(cls, cfg: CfgNode) -> list[str]:
        return ["MODEL.SEGMENTER.HEADS", "MODEL.SEGMENTER.IMAGE_SIZE"]

    @classmethod
    def translate_config(cls, values: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
        return translate_variant(values, path) if "net_kwargs" in values else values

    @classmethod
    def tasks(cls, cfg: CfgNode) -> list[str]:
        return ["semantic"]

    @classmethod
    def usual_side(cls, cfg: CfgNode) -> int:
        return cfg.MODEL.SEGMENTER.WINDOW_SIZE

    @property
    def backbone(self) -> Vit:
        return self.encoder

    @property
    def sem_seg_head(self) -> nn.Module:
        return self.decoder

    def network(self) -> Network:
        return Network(self.encoder, self.decoder, self.keep_reduced)

    def logits(self, images: Tensor) -> Tensor:
        """Map normalised (B, 3, H, W) to (B, K, H, W) in one pass, with no windows."""
        return self.network()(images)["logits"]

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        patches = self.encoder(images)[:, self.encoder.prefixed :]
        return [patches.unflatten(1, self.encoder.grid_size(images)).permute(0, 3, 1, 2)]

    @torch.no_grad()
    def forward(self, batched_inputs: list[dict[str, Any]]) -> list[dict[str, Tensor]]:
        results = []
        for item in batched_inputs:
            scores = self.pixel_mean.new_empty(*self.output_size(item), self.num_classes)
            for rows, band in self._probabilities(item):
                scores[rows] = band
            results.append({"sem_seg": scores.permute(2, 0, 1)})
        return results

    def launch(self, batch: list[dict[str, Any]], threshold: float | None) -> list[Pending]:
        (item,) = batch
        labels = self.pixel_mean.new_empty(self.output_size(item), dtype=torch.int16)
        total = self.pixel_mean.new_zeros(())
        for rows, band in self._probabilities(item):
            labels[rows] = band.argmax(dim=2)
            total += band.sum()
        return [Pending({"labels": labels, "total": total}, partial(Result.from_tensors, width=0))]

    @torch.no_grad()
    def importance(self, item: dict[str, Any]) -> Tensor:
        """One pass over the whole image, with no windows, so that the map covers one grid."""
        logits = self.logits(self.preprocess([item]).tensor)
        labels = F.avg_pool2d(logits, max(1, self.size_divisibility // 4))[0].argmax(dim=0)
        return region_importance(labels == labels.unique()[:, None, None], reach=2)

    def _probabilities(self, item: dict[str, Any]) -> Iterator[tuple[slice, Tensor]]:
        """Yield rows of the output and the class probabilities there, (rows, W, K)."""
        size = self.output_size(item)
        views = (resized_bands(logits, size) for logits in self._views(item))
        if not self.scales:
            yield from ((rows, band.softmax(dim=2)) for rows, band in next(views))
            return
        # Twelve views' logits would not fit in memory together, so they are summed in turn.
        total, count = self.pixel_mean.new_zeros(*size, self.num_classes), 0
        for view in views:
            count += 1
            for rows, band in view:
                total[rows] += band.softmax(dim=2)
        yield slice(None), total.div_(count)

    def _views(self, item: dict[str, Any]) -> Iterator[Tensor]:
        """Yield the logits (K, h, w) of each scale, plain and mirrored back."""
        pictures, share = [item["image"]], item.get("scale", 1)
        if self.scales:
            photo = item.get("original", item["image"].permute(1, 2, 0).cpu().numpy())
            pictures = [self.prepare.resized(photo, share * scale) for scale in self.scales]
        batch = self.window_batch or (1 if self.device.type == "cpu" else GPU_WINDOW_BATCH)
        # A smaller input needs smaller windows, or it would just be enlarged again.
        window, stride = (max(1, round(share * side)) for side in (self.window, self.stride))
        for picture in pictures:
            image = self.normalise(picture)
            yield sliding_logits(self.logits, image, window, stride, batch)
            if self.flip:
                yield sliding_logits(self.logits, image.flip(2), window, stride, batch).flip(2)


def _check(cfg: CfgNode) -> None:
    keys = cfg.MODEL.SEGMENTER
    require_choice(cfg, "MODEL.SEGMENTER.DECODER", ["mask", "linear"])
    if not 0 < keys.WINDOW_STRIDE <= keys.WINDOW_SIZE:
        raise InputError(f"WINDOW_STRIDE must be from 1 to WINDOW_SIZE, got {keys.WINDOW_STRIDE}")
    if cfg.TEST.PAD_MULTIPLE:
        raise InputError("TEST.PAD_MULTIPLE is not for Segmenter: its windows have one size")
    ends = [span.end for span in Setting.from_config(cfg).spans]
    if keys.KEEP_REDUCED and ends and max(ends) < keys.DEPTH:
        raise InputError(f"KEEP_REDUCED needs L_B + L_M to be {keys.DEPTH}, the last block")
