"""Detectron2's trainer, with MaskDINO's data, optimiser and starting weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, get_cfg
from detectron2.data import build_detection_train_loader
from detectron2.engine import AMPTrainer, DefaultTrainer, SimpleTrainer, TrainerBase, hooks
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import CommonMetricPrinter, JSONWriter
from torch import nn

from token_adapter.calibration.file import Calibration
from token_adapter.d2.checkpoint.files import CLASSES_KEY, RECORD_KEY, read_checkpoint
from token_adapter.d2.checkpoint.weights import load_weights
from token_adapter.d2.config.overrides import require_choice, with_overrides
from token_adapter.d2.data.classes import plain_name
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.engine.training.feature_cache import cached_batches
from token_adapter.d2.engine.training.mapper import MAPPERS, build_mapper
from token_adapter.d2.engine.training.optimizer import build_optimizer
from token_adapter.d2.engine.training.records import SAMPLERS, build_sampler, training_records
from token_adapter.d2.modeling.build import build_untrained, load_starting_weights
from token_adapter.d2.modeling.meta_arch import architecture
from token_adapter.d2.modeling.record import check_record, config_record
from token_adapter.errors import InputError
from token_adapter.io.progress import progress
from token_adapter.io.writing import Outputs, save_tensors
from token_adapter.patch.apply import applied_to, apply_setting

WRITE_PERIOD = 20
# Weights train in float32. Mixed precision is SOLVER.AMP's job, on GPUs.
_PLAIN = {"MODEL.PRECISION": "fp32", "MODEL.COMPILE": False, "MODEL.CUDA_GRAPHS": False}


class Trainer(DefaultTrainer):
    """Its checkpoints are written whole or not at all, and read without running code."""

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
        self._outputs, self._evaluate = outputs, evaluate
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
        self.register_hooks(self.build_hooks())

    def resume_or_load(self, resume: bool = True) -> None:
        if resume and self._last:
            self._resume(self._last)
        else:
            load_starting_weights(self.network, self.cfg)

    def save(self, name: str) -> None:
        contents = {
            "model": self.network.state_dict(),
            # Detectron2 0.6 would leave the optimiser out.
            "trainer": self.state_dict() | {"_trainer": self._trainer.state_dict()},
            "iteration": self.iter,
            CLASSES_KEY: self.cfg.MODEL.CLASSES,  # so that no training labels are needed
            RECORD_KEY: config_record(self.cfg),
        }
        with self._outputs.writing(f"{name}.pth") as scratch:
            save_tensors(contents, scratch)
        self._outputs.write_text("last_checkpoint", f"{name}.pth")

    def _resume(self, path: Path) -> None:
        """Rates and decays stay those of the config, which may have changed since."""
        contents, optimizer = read_checkpoint(path), self._trainer.optimizer
        advice = "Start from it as MODEL.WEIGHTS, with another OUTPUT_DIR"
        recorded = [*map(plain_name, contents.get(CLASSES_KEY, []))]
        if recorded and recorded != [*map(plain_name, self.cfg.MODEL.CLASSES)]:
            raise InputError(f"cannot resume {path}: it was trained on other classes. {advice}")
        check_record(contents.get(RECORD_KEY, {}), self.cfg, contents["model"], path)
        load_weights(self.network, contents["model"], str(path))
        groups = list(map(dict, optimizer.param_groups))
        try:
            self._trainer.load_state_dict(contents["trainer"]["_trainer"])
        except (KeyError, ValueError) as error:
            fault = "its optimiser does not group the layers as this config does"
            raise InputError(f"cannot resume {path}: {fault}. {advice}") from error
        self.start_iter = contents["trainer"]["iteration"] + 1
        self.scheduler.last_epoch = min(self.start_iter, self.max_iter - 1)
        rates = self.scheduler.get_lr()
        for group, configured, rate in zip(optimizer.param_groups, groups, rates, strict=True):
            group.update(configured, lr=rate)
        self.follow_weights()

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

    def build_hooks(self) -> list[Any]:
        steps = [hooks.IterationTimer(), hooks.LRScheduler()]
        steps.append(hooks.CallbackHook(after_step=Trainer._save_and_evaluate))
        if not comm.is_main_process():
            return steps
        metrics = Path(self.cfg.OUTPUT_DIR, "metrics.json")
        metrics.parent.mkdir(parents=True, exist_ok=True)
        writers = [CommonMetricPrinter(self.max_iter), JSONWriter(str(metrics))]
        return [*steps, hooks.PeriodicWriter(writers, WRITE_PERIOD), _ProgressBar()]

    def _batches(self) -> Iterator[list[Record]]:
        """Start at the first step, when the weights and the iteration have been restored."""
        cfg = self.cfg
        self._seed()
        if cfg.DATALOADER.CACHE_FEATURES:
            yield from cached_batches(cfg, self._records, self.network)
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

    def _save_and_evaluate(self) -> None:
        period, done = self.cfg.TEST.EVAL_PERIOD, self.iter + 1
        if comm.is_main_process() and done % self.cfg.SOLVER.CHECKPOINT_PERIOD == 0:
            self.save(f"model_{self.iter:07d}")
        if comm.is_main_process() and done == self.max_iter:
            self.save("model_final")
        is_due = period > 0 and done % period == 0 and done < self.max_iter
        if is_due or done % WRITE_PERIOD == 0:
            self.follow_weights()
        if self._evaluate and is_due:
            self.storage.put_scalars(**self._evaluate(self.network), smoothing_hint=False)

    def _seed(self) -> None:
        """The seed depends on the first step, so that a resumed run sees new batches."""
        offset = self.start_iter * comm.get_world_size() + comm.get_rank()
        seed_all_rng(None if self.cfg.SEED < 0 else self.cfg.SEED + offset)


def last_checkpoint(folder: Path) -> Path | None:
    pointer = folder / "last_checkpoint"
    return folder / pointer.read_text().strip() if pointer.exists() else None


def _map_or_return_error(mapper: Callable[[Record], Record], record: Record) -> Record | InputError:
    """Torch would put a worker's whole traceback into the message of an error that it raised."""
    try:
        return mapper(record)
    except InputError as error:
        return error


class _ProgressBar(hooks.HookBase):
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
    require_choice(cfg, "DATALOADER.SAMPLER_TRAIN", SAMPLERS)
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
