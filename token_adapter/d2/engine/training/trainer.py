"""Detectron2's trainer, with MaskDINO's data, optimiser and starting weights."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, get_cfg
from detectron2.data import build_detection_train_loader
from detectron2.engine import (
    AMPTrainer,
    DefaultTrainer,
    HookBase,
    SimpleTrainer,
    TrainerBase,
    hooks,
)
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import CommonMetricPrinter, JSONWriter
from torch import nn

from token_adapter.calibration.file import Calibration
from token_adapter.d2.checkpoint.locating import recorded_classes
from token_adapter.d2.config.overrides import require_choice, with_overrides
from token_adapter.d2.data.classes import plain_name
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.engine.training.checkpointer import Checkpointer, last_checkpoint
from token_adapter.d2.engine.training.feature_cache import CachedFeatures
from token_adapter.d2.engine.training.mapper import MAPPERS, build_mapper
from token_adapter.d2.engine.training.optimizer import build_optimizer
from token_adapter.d2.engine.training.records import build_sampler, training_records
from token_adapter.d2.modeling.build import build_untrained, load_starting_weights
from token_adapter.d2.modeling.meta_arch import architecture
from token_adapter.errors import InputError
from token_adapter.io.progress import progress
from token_adapter.io.writing import Outputs
from token_adapter.patch.apply import applied_to, apply_setting

WRITE_PERIOD = 20
# Weights train in float32. Mixed precision is SOLVER.AMP's job, on GPUs.
_PLAIN = {"MODEL.PRECISION": "fp32", "MODEL.COMPILE": False, "MODEL.CUDA_GRAPHS": False}


class Trainer(DefaultTrainer):
    def __init__(
        self, cfg: CfgNode, outputs: Outputs, evaluate: Callable[[Any], Any] | None = None
    ) -> None:
        """`evaluate` is called every `TEST.EVAL_PERIOD` steps, and returns metrics to log."""
        # DefaultTrainer's own constructor takes every process for a GPU.
        TrainerBase.__init__(self)
        cfg = self.auto_scale_workers(cfg, comm.get_world_size())
        _check(cfg)
        self._last = last_checkpoint(Path(cfg.OUTPUT_DIR))
        self._records, classes = training_records(cfg, str(self._last or cfg.MODEL.WEIGHTS))
        self.cfg = cfg = with_overrides(cfg, {"MODEL.CLASSES": classes})
        self._evaluate = evaluate
        self.start_iter, self.max_iter = 0, cfg.SOLVER.MAX_ITER
        self._seed()
        self.network = build_untrained(with_overrides(cfg, _PLAIN)).train()
        on_gpu = self.network.device.type == "cuda"
        model: nn.Module = self.network
        if comm.get_world_size() > 1:
            if on_gpu and cfg.MODEL.RESNETS.NORM == "SyncBN":
                nn.SyncBatchNorm.convert_sync_batchnorm(model)
            model = nn.parallel.DistributedDataParallel(
                model,
                broadcast_buffers=False,
                find_unused_parameters=self.network.has_unused_weights,
            )
        optimizer = build_optimizer(cfg, self.network)
        stepper = AMPTrainer if on_gpu and cfg.SOLVER.AMP.ENABLED else SimpleTrainer
        self._trainer = stepper(model, self._batches(), optimizer)
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.checkpointer = Checkpointer(self.network, cfg.OUTPUT_DIR, trainer=weakref.proxy(self))
        self.checkpointer.classes, self.checkpointer.outputs = classes, outputs
        self.checkpointer.cfg = cfg
        self.register_hooks(self.build_hooks())

    def resume_or_load(self, resume: bool = True) -> None:
        if resume and self.checkpointer.has_checkpoint():
            recorded, classes = recorded_classes(str(self._last)), self.checkpointer.classes
            if recorded and [*map(plain_name, recorded)] != [*map(plain_name, classes)]:
                raise InputError(
                    f"cannot resume {self._last}: it was trained on other classes. "
                    "Start from it as MODEL.WEIGHTS, with another OUTPUT_DIR"
                )
            self.checkpointer.resume()
            self.start_iter = self.iter + 1
            self.follow_weights()
        else:
            load_starting_weights(self.network, self.cfg)

    def follow_weights(self) -> Calibration | None:
        """Fold the calibration with the present weights, which train with it. Returns it."""
        setting, calibration = applied_to(self.network)
        if calibration is not None:
            calibration = calibration.following(self.network)
            apply_setting(self.network, setting, calibration)
        return calibration

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: Any) -> Any:
        if cfg.SOLVER.LR_SCHEDULER_NAME != "WarmupPolyLR":
            return super().build_lr_scheduler(cfg, optimizer)
        from detectron2.projects.deeplab import build_lr_scheduler  # it registers heads

        return build_lr_scheduler(cfg, optimizer)

    # Detectron2 0.6 leaves the optimiser out of its checkpoints.
    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_trainer": self._trainer.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Rates and decays stay those of the config, which may have changed since."""
        optimizer, scheduler = self._trainer.optimizer, self.scheduler
        groups, schedule = list(map(dict, optimizer.param_groups)), dict(vars(scheduler))
        super().load_state_dict(state_dict)
        self._trainer.load_state_dict(state_dict["_trainer"])
        vars(scheduler).update(schedule, last_epoch=min(scheduler.last_epoch, self.max_iter - 1))
        for group, configured, rate in zip(
            optimizer.param_groups, groups, scheduler.get_lr(), strict=True
        ):
            group.update(configured, lr=rate)

    def build_hooks(self) -> list[HookBase | None]:
        cfg, is_main = self.cfg, comm.is_main_process()
        period = cfg.SOLVER.CHECKPOINT_PERIOD
        return [
            hooks.IterationTimer(),
            hooks.LRScheduler(),
            hooks.PeriodicCheckpointer(self.checkpointer, period) if is_main else None,
            hooks.CallbackHook(after_step=Trainer._evaluate_if_due),
            hooks.PeriodicWriter(self.build_writers(), WRITE_PERIOD) if is_main else None,
            _ProgressBar() if is_main else None,
        ]

    def build_writers(self) -> list[Any]:
        metrics = Path(self.cfg.OUTPUT_DIR, "metrics.json")
        metrics.parent.mkdir(parents=True, exist_ok=True)
        return [CommonMetricPrinter(self.max_iter), JSONWriter(str(metrics))]

    def _batches(self) -> Iterator[list[Record]]:
        """Start at the first step, when the weights and the iteration have been restored."""
        cfg = self.cfg
        self._seed()
        if cfg.DATALOADER.CACHE_FEATURES:
            yield from CachedFeatures(cfg, self._records, self.network)
            return
        loader = build_detection_train_loader(
            self._records,
            mapper=partial(_map_or_return_error, build_mapper(cfg)),
            sampler=build_sampler(cfg, self._records),
            total_batch_size=cfg.SOLVER.IMS_PER_BATCH,
            aspect_ratio_grouping=False,
            num_workers=cfg.DATALOADER.NUM_WORKERS,
        )
        for batch in loader:
            for item in batch:
                if isinstance(item, InputError):
                    raise item
            yield batch

    def _evaluate_if_due(self) -> None:
        period, done = self.cfg.TEST.EVAL_PERIOD, self.iter + 1
        is_due = period > 0 and done % period == 0 and done < self.max_iter
        if is_due or done % WRITE_PERIOD == 0:
            self.follow_weights()
        if self._evaluate and is_due:
            self.storage.put_scalars(**self._evaluate(self.network), smoothing_hint=False)

    def _seed(self) -> None:
        """The seed depends on the first step, so that a resumed run sees new batches."""
        offset = self.start_iter * comm.get_world_size() + comm.get_rank()
        seed_all_rng(None if self.cfg.SEED < 0 else self.cfg.SEED + offset)


def _map_or_return_error(mapper: Callable[[Record], Record], record: Record) -> Record | InputError:
    """Torch would put a worker's whole traceback into the message of an error that it raised."""
    try:
        return mapper(record)
    except InputError as error:
        return error


class _ProgressBar(HookBase):
    def before_train(self) -> None:
        trainer = self.trainer
        self._bar = progress(desc="training", total=trainer.max_iter, initial=trainer.start_iter)

    def after_step(self) -> None:
        loss = self.trainer.storage.history("total_loss").median(WRITE_PERIOD)
        self._bar.set_postfix(loss=f"{loss:.2f}", refresh=False)
        self._bar.update()

    def after_train(self) -> None:
        self._bar.close()


def _check(cfg: CfgNode) -> None:
    architecture(cfg).check_training(cfg)
    require_choice(cfg, "INPUT.DATASET_MAPPER_NAME", MAPPERS)
    require_choice(
        cfg, "DATALOADER.SAMPLER_TRAIN", ["TrainingSampler", "RepeatFactorTrainingSampler"]
    )
    require_choice(cfg, "DATALOADER.REPEAT_SQRT", [True])
    require_choice(cfg, "INPUT.RANDOM_FLIP", ["horizontal", "vertical", "none"])
    require_choice(cfg, "TEST.PRECISE_BN.ENABLED", [False])
    require_choice(cfg, "SOLVER.WARMUP_METHOD", ["linear", "constant"])
    require_choice(cfg, "SOLVER.CLIP_GRADIENTS.CLIP_TYPE", ["full_model", "value", "norm"])
    schedules = ["WarmupMultiStepLR", "WarmupCosineLR", "WarmupPolyLR"]
    if "RESCALE_INTERVAL" in get_cfg().SOLVER:  # Detectron2's main branch
        schedules.append("WarmupStepWithFixedGammaLR")
    else:
        require_choice(cfg, "SOLVER.BASE_LR_END", [0])
        require_choice(cfg, "SOLVER.RESCALE_INTERVAL", [False])
    require_choice(cfg, "SOLVER.LR_SCHEDULER_NAME", schedules)
    for key in ("MAX_ITER", "IMS_PER_BATCH", "CHECKPOINT_PERIOD"):
        if cfg.SOLVER[key] < 1:
            raise InputError(f"SOLVER.{key} must be 1 or more, got {cfg.SOLVER[key]}")
    if cfg.DATALOADER.CACHE_FEATURES and cfg.MODEL.BACKBONE.FREEZE_AT < 5:
        raise InputError("DATALOADER.CACHE_FEATURES needs a frozen backbone: BACKBONE.FREEZE_AT 5")
    if cfg.SOLVER.IMS_PER_BATCH % comm.get_world_size():
        raise InputError(f"SOLVER.IMS_PER_BATCH must divide by {comm.get_world_size()} processes")
