"""Turning settings into the entrants of a trial. Settings share their weights where they can."""

from __future__ import annotations

from typing import Any

from detectron2.config import CfgNode

from token_adapter.d2.config.loading import predicted_tasks
from token_adapter.d2.data.coco_format import Record
from token_adapter.d2.finite import FiniteWatch
from token_adapter.d2.models import load_model_or_backbone
from token_adapter.d2.study.content import Content, content_of
from token_adapter.d2.study.settings import Setting
from token_adapter.d2.study.sources import Source
from token_adapter.errors import InputError
from token_adapter.measure.copies import twin
from token_adapter.measure.flops import count_gflops
from token_adapter.modeling.hook import attach, without_reduction
from token_adapter.modeling.meta_arch import MetaArch
from token_adapter.study.feature_error import Features
from token_adapter.study.trial import Entrant


class Workshop:
    """An entrant takes a `Source` and gives a `Content`. Without `whole_model`, only features."""

    def __init__(self, cfg: CfgNode, whole_model: bool = True) -> None:
        self.cfg, self.whole_model = without_reduction(cfg), whole_model
        self._loaded: dict[str, MetaArch] = {}

    @property
    def unreduced(self) -> MetaArch:
        return self.loaded(self.cfg)

    def loaded(self, cfg: CfgNode) -> MetaArch:
        """Return the config's model with no reduction. Settings share it: do not change it."""
        plain = cfg.clone()
        plain.MODEL.TOKEN_ADAPTER = self.cfg.MODEL.TOKEN_ADAPTER.clone()
        if plain.MODEL.PRECISION != "int8":  # whose packed weights depend on the calibration
            plain.MODEL.CALIBRATION = ""
        if predicted_tasks(plain) != predicted_tasks(self.cfg):
            theirs, ours = (" and ".join(predicted_tasks(one)) for one in (plain, self.cfg))
            raise InputError(f"a setting's model has the task {theirs}, but the config has {ours}")
        if self.whole_model and not plain.MODEL.WEIGHTS:
            raise InputError("a setting's config names no MODEL.WEIGHTS")
        if (key := plain.dump()) not in self._loaded:
            self._loaded[key] = load_model_or_backbone(plain)
        return self._loaded[key]

    def twin(self, cfg: CfgNode) -> MetaArch:
        model = self.loaded(cfg)
        return twin(model, [model.prepare])

    def model(self, setting: Setting) -> MetaArch:
        return attach(self.twin(setting.cfg), setting.cfg)

    def item(self, setting: Setting, source: Source) -> Record:
        """Return the setting's input. Its prompts and its result's size are the unreduced one's."""
        model, item = self.loaded(setting.cfg), source.item
        if _protocol(setting.cfg) != _protocol(self.cfg):
            kept = ("file_name", "image_id", "height", "width", "prompts")
            own = model.prepare.of_record(source.photo, source.record or {})
            item = own | {key: item[key] for key in kept if key in item}
        return item if setting.scale == 1 else model.scaled(item, setting.scale)

    def entrant(self, setting: Setting, model: MetaArch | None = None) -> Entrant:
        """`model` is the setting's own, if that has been made."""
        own = self.model(setting) if model is None else model

        def run(item: Record) -> Any:
            if not self.whole_model:
                return features_of(own, item)
            with FiniteWatch(own, setting.cfg.MODEL.PRECISION) as watch:
                (output,) = own([item])
            watch.check(item.get("file_name", "a photo"))
            return output

        def finish(item: Record, output: Any) -> Content:
            return content_of(output) if self.whole_model else Content(features=output)

        def prepare(source: Source) -> Record:
            return self.item(setting, source)

        return Entrant(setting.name, run, prepare, finish, setting.family)

    def gflops(self, setting: Setting, model: MetaArch, source: Source) -> float:
        images = model.preprocess([self.item(setting, source)]).tensor
        network: Any = model.network() if self.whole_model else model.backbone
        return count_gflops(network, images)


def features_of(model: MetaArch, item: Record) -> Features:
    images = model.preprocess([item]).tensor
    height, width = (item["image"].shape[axis] / images.shape[axis] for axis in (-2, -1))
    return Features(model.feature_maps(images), (height, width))


def _protocol(cfg: CfgNode) -> tuple[object, ...]:
    return cfg.INPUT, cfg.MODEL.META_ARCHITECTURE, cfg.TEST.AUG
