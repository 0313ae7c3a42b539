"""What OWL-ViT, SAM and SAM 2 share: transformers loads them, and each takes a square."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

from detectron2.config import CfgNode

from token_adapter.d2.checkpoint.preprocessing import honour_normalisation
from token_adapter.d2.checkpoint.repository import read_settings
from token_adapter.d2.config.overrides import require_choice
from token_adapter.d2.modeling.inputs import PatchInputs
from token_adapter.d2.modeling.meta_arch import MetaArch
from token_adapter.projects.owl.postprocess import USUAL_THRESHOLD


class HubModel(MetaArch):
    input_maker: type[PatchInputs]
    borrows_blocks = loads_own_weights = open_vocabulary = True
    pretrained_keys: tuple[str, ...] = ("MODEL.WEIGHTS",)
    usual_threshold = USUAL_THRESHOLD

    @abstractmethod
    def load_parts(self, cfg: CfgNode) -> tuple[Any, Any]:
        """Return the backbone, which has a `patch` size, and the head."""

    def build(self, cfg: CfgNode) -> None:
        require_choice(cfg, "TEST.AUG.ENABLED", [False])
        require_choice(cfg, "TEST.PAD_MULTIPLE", [0])  # all inputs have one size
        self.backbone, self.sem_seg_head = self.load_parts(cfg)
        require_choice(cfg, self.input_maker.patch_key, [self.backbone.patch])
        preprocessing, _ = self.input_maker.stored_preprocessing(cfg.MODEL.WEIGHTS)
        honour_normalisation(self, preprocessing)
        self.prepare.mode = preprocessing.mode(self.input_maker.mode)
        self.size_divisibility = self.backbone.patch

    @classmethod
    def checkpoint_keys(cls, cfg: CfgNode) -> dict[str, int]:
        """Return the config keys that the weights decide."""
        source = cfg.MODEL.WEIGHTS
        vision = read_settings(source, "config.json", "MODEL.WEIGHTS").get("vision_config") or {}
        keys = {"INPUT.MAX_SIZE_TEST": cls.input_maker.stored_preprocessing(source)[1]}
        if "patch_size" in vision:
            keys[cls.input_maker.patch_key] = vision["patch_size"]
        return keys

    @classmethod
    def usual_side(cls, cfg: CfgNode) -> int:
        return cfg.INPUT.MAX_SIZE_TEST
