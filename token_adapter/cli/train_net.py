"""What train_net.py runs."""

from __future__ import annotations

import argparse
import logging
import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import default_argument_parser
from detectron2.utils import comm

from token_adapter.cli.console import headline_metrics, logging_to, print_table, short_errors
from token_adapter.cli.user_modules import add_import_argument, import_user_modules
from token_adapter.d2 import load_config, load_model
from token_adapter.d2.evaluation.expected import expected_results, require_expected
from token_adapter.d2.evaluation.running import Evaluation
from token_adapter.d2.launch import Cluster, launch
from token_adapter.d2.model_folder import check_model_folder, save_model_folder
from token_adapter.d2.outputs import Outputs
from token_adapter.d2.training.checkpointer import last_checkpoint
from token_adapter.d2.training.trainer import Trainer
from token_adapter.errors import InputError
from token_adapter.modeling.meta_arch import MetaArch

logger = logging.getLogger(__name__)

MODEL_FOLDER = "model"


def main(argv: Sequence[str] | None = None) -> None:
    parser = default_argument_parser()
    parser.set_defaults(dist_url="auto")
    add_import_argument(parser)
    args = parser.parse_args(argv)
    with short_errors():
        import_user_modules(args.imports)
        if not args.config_file:
            raise InputError("name a config with --config-file")
        on_gpus = load_config(args.config_file, args.opts).MODEL.DEVICE != "cpu"
        cluster = Cluster(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
        launch(partial(run, args), cluster, on_gpus)


@short_errors()
def run(args: argparse.Namespace) -> None:
    """Train or evaluate, in one of the processes."""
    import_user_modules(getattr(args, "imports", ()))  # a spawned process starts bare
    cfg = load_config(args.config_file, args.opts)
    output, rank = Path(cfg.OUTPUT_DIR), comm.get_rank()
    if args.eval_only and not cfg.DATASETS.TEST:
        raise InputError("DATASETS.TEST is empty: name a dataset, or set DATASETS.TEST_FILES")
    expected_results(cfg)
    with ExitStack() as stack:
        outputs = Outputs(output, _is_ours)
        if rank == 0:
            stack.enter_context(outputs).check("results.json", _config_name(output, args.eval_only))
        comm.synchronize()
        stack.enter_context(logging_to(output / (f"log.rank{rank}.txt" if rank else "log.txt")))
        logger.info("Config:\n%s", cfg.dump())
        if args.eval_only:
            if args.resume:
                _use_last_checkpoint(cfg)
            evaluations = _evaluations(cfg)
        else:
            evaluations = _train(cfg, outputs, args.resume)
        if not evaluations:
            return
        model = load_model(cfg)
        results = [evaluation.run(model, keep_journal=True) for evaluation in evaluations]
        if rank == 0:
            if args.eval_only:
                outputs.write_text(_config_name(output, True), cfg.dump())
            _report(outputs, results)
            for evaluation in evaluations:
                evaluation.discard_journal()
            require_expected(cfg, results[0])


def _is_ours(path: Path) -> bool:
    """Recognise a whole dumped config, and results, that no ledger lists."""
    marks = {".yaml": (b"TOKEN_ADAPTER:", b"\nGLOBAL:"), ".json": (b'"seconds_per_image"',)}
    return all(mark in path.read_bytes() for mark in marks[path.suffix])


def _config_name(output: Path, eval_only: bool) -> str:
    """An evaluation in a training run's folder leaves the record of the training alone."""
    return "inference/config.yaml" if eval_only and last_checkpoint(output) else "config.yaml"


def _use_last_checkpoint(cfg: CfgNode) -> None:
    if last := last_checkpoint(Path(cfg.OUTPUT_DIR)):
        cfg.MODEL.WEIGHTS = str(last)


def _evaluations(cfg: CfgNode) -> list[Evaluation]:
    folder = Path(cfg.OUTPUT_DIR, "inference")
    return [Evaluation(cfg, name, folder / name.replace("/", "%2F")) for name in cfg.DATASETS.TEST]


def _train(cfg: CfgNode, outputs: Outputs, resume: bool) -> list[Evaluation]:
    """Train, and return the evaluations of the classes that were trained."""

    def evaluate(model: MetaArch) -> dict[str, float]:
        return {
            f"{evaluation.dataset}/{name}": value
            for evaluation in evaluations
            for name, value in headline_metrics(evaluation.run(model)).items()
        }

    output = outputs.folder
    if last_checkpoint(output) and not resume:
        raise InputError(f"{output} holds an earlier run: pass --resume, or set another OUTPUT_DIR")
    for path in () if last_checkpoint(output) else output.glob("model_*.pth"):
        if re.fullmatch(r"model_(final|\d{7,})", path.stem):
            raise InputError(f"training could replace {path}: move it, or set another OUTPUT_DIR")
    check_model_folder(output / MODEL_FOLDER)
    trainer = Trainer(cfg, evaluate)
    evaluations = _evaluations(trainer.cfg)
    trainer.resume_or_load(resume)
    trains, is_main = trainer.start_iter < trainer.max_iter, comm.is_main_process()
    if trains:
        if is_main:
            outputs.write_text("config.yaml", cfg.dump())
        trainer.train()
    comm.synchronize()
    for own in (cfg, trainer.cfg):
        _use_last_checkpoint(own)
    if is_main and (trains or not (output / MODEL_FOLDER).exists()):
        save_model_folder(trainer.network, trainer.cfg, output / MODEL_FOLDER)
    if is_main and trains:
        outputs.write_text("config.yaml", cfg.dump())
    return evaluations


def _report(outputs: Outputs, results: list[dict[str, Any]]) -> None:
    """Write `results.json` and print the table."""
    output, (first, *others) = outputs.folder, results
    outputs.write_json("results.json", {**first, "more_datasets": others} if others else first)
    settings, hardware = first["settings"], first["environment"]["hardware"]
    print(f"\n{settings['reduction']}; {settings['PRECISION']} on {hardware}")
    print_table([_row(result) for result in results])
    print(f"Times are per image. Results: {output / 'results.json'}  Log: {output / 'log.txt'}")


def _row(result: dict[str, Any]) -> dict[str, Any]:
    seconds = result["seconds_per_image"]
    parts = {"backbone": "backbone", "head": "head", "post": "postprocessing", "total": "total"}
    return {
        "dataset": result["dataset"],
        "images": result["images"],
        **headline_metrics(result),
        **{f"{label} ms": 1000 * seconds[part] for label, part in parts.items()},
        "im/s": 1 / seconds["total"],
    }


if __name__ == "__main__":
    main()
