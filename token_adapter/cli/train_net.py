"""What train_net.py runs."""

from __future__ import annotations

import argparse
import logging
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import default_argument_parser
from detectron2.utils import comm

from token_adapter.cli.arguments import add_import_argument, import_user_modules
from token_adapter.cli.console import logging_to, print_table, short_errors
from token_adapter.d2 import load_config, load_model
from token_adapter.d2.config.loading import input_files
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.engine.launch import Cluster, launch
from token_adapter.d2.engine.training.trainer import Trainer, last_checkpoint
from token_adapter.d2.evaluation.result_files import INSTANCE_RESULTS, PANOPTIC_RESULTS
from token_adapter.d2.evaluation.scores import headline_scores
from token_adapter.d2.modeling.build import free_memory
from token_adapter.d2.modeling.meta_arch import MetaArch
from token_adapter.d2.modeling.model_folder import check_model_folder, save_model_folder
from token_adapter.d2.study.runs import RunsFile
from token_adapter.errors import InputError
from token_adapter.io.writing import Outputs

logger = logging.getLogger(__name__)

MODEL_FOLDER, CALIBRATION = "model", "model_final.calibration.safetensors"


def main(argv: Sequence[str] | None = None) -> None:
    parser = default_argument_parser()
    parser.set_defaults(dist_url="auto")
    # The original's script takes these two as well, and never reads the second.
    parser.add_argument("--eval_only", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--EVAL_FLAG", help=argparse.SUPPRESS)
    add_import_argument(parser)
    args = parser.parse_args(argv)
    with short_errors():
        import_user_modules(args.imports)
        if not args.config_file:
            raise InputError("name a config with --config-file")
        on_gpus = load_config(args.config_file, args.opts, is_final=True).MODEL.DEVICE != "cpu"
        cluster = Cluster(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
        launch(partial(run, args), cluster, on_gpus)


@short_errors()
def run(args: argparse.Namespace) -> None:
    """Train or evaluate, in one of the processes."""
    import_user_modules(args.imports)  # a spawned process starts bare
    cfg = load_config(args.config_file, args.opts, is_final=True)
    output, rank = Path(cfg.OUTPUT_DIR), comm.get_rank()
    if args.eval_only and not cfg.DATASETS.TEST:
        raise InputError("DATASETS.TEST is empty: name a dataset, or set DATASETS.TEST_FILES")
    _expected_results(cfg)  # so that a mistake in them ends the run now
    inputs = input_files(args.config_file, cfg)
    if args.resume and last_checkpoint(output):  # it is asked to replace its own checkpoints
        inputs = [path for path in inputs if path.suffix != ".pth" and path.name != CALIBRATION]
    outputs = Outputs(output, inputs)
    with ExitStack() as stack:
        if rank == 0:
            stack.enter_context(outputs).adopt(_files_of_an_earlier_release(output))
            outputs.check("results.json", _config_name(outputs, args.eval_only))
            runs = RunsFile(output) if args.eval_only else None
        comm.synchronize()
        stack.enter_context(logging_to(output / (f"log.rank{rank}.txt" if rank else "log.txt")))
        logger.info("Config:\n%s", cfg.dump())
        if args.eval_only:
            if args.resume:
                _use_last_checkpoint(cfg)
            evaluations = _evaluations(cfg, outputs)
        else:
            evaluations = _train(cfg, outputs, args.resume)
        if not evaluations:
            return
        model = free_memory(load_model(cfg))
        results = [evaluation.run(model) for evaluation in evaluations]
        if rank == 0:
            if args.eval_only:
                outputs.write_text(_config_name(outputs, True), cfg.dump())
            _report(outputs, results)
            if runs:
                runs.append(cfg, model, results, evaluations)
            for evaluation in evaluations:
                evaluation.discard()
            _require_expected(cfg, results[0])


def _files_of_an_earlier_release(folder: Path) -> list[str]:
    """Before 0.2.0 a run did not list all that it wrote. Its whole dumped config tells it."""
    config, results = folder / "config.yaml", folder / "results.json"
    marks = b"\n  TOKEN_ADAPTER:\n", b"\nGLOBAL:\n"
    if not (config.is_file() and all(mark in config.read_bytes() for mark in marks)):
        return []
    paths = [config, *folder.glob("last_checkpoint")]
    paths += _checkpoints(folder) if last_checkpoint(folder) else []
    if results.is_file() and b'"seconds_per_image"' in results.read_bytes():
        names = INSTANCE_RESULTS, PANOPTIC_RESULTS
        paths += [results, *(path for name in names for path in folder.glob(f"inference/*/{name}"))]
    return [path.relative_to(folder).as_posix() for path in paths]


def _checkpoints(folder: Path) -> list[Path]:
    return [
        path for path in folder.glob("*.pth") if re.fullmatch(r"model_(final|\d{7,})", path.stem)
    ]


def _config_name(outputs: Outputs, eval_only: bool) -> str:
    """A run leaves the config that it read alone, and an evaluation that of a training too."""
    is_trained = eval_only and last_checkpoint(outputs.folder)
    name = "inference/config.yaml" if is_trained else "config.yaml"
    return name.replace(".yaml", ".latest.yaml") if outputs.is_input(name) else name


def _use_last_checkpoint(cfg: CfgNode) -> None:
    if last := last_checkpoint(Path(cfg.OUTPUT_DIR)):
        cfg.MODEL.WEIGHTS = str(last)
        if cfg.MODEL.CALIBRATION and last.with_name(CALIBRATION).exists():
            cfg.MODEL.CALIBRATION = str(last.with_name(CALIBRATION))


def _evaluations(cfg: CfgNode, outputs: Outputs) -> list[Evaluation]:
    return [Evaluation(cfg, name, outputs) for name in cfg.DATASETS.TEST]


def _train(cfg: CfgNode, outputs: Outputs, resume: bool) -> list[Evaluation]:
    """Train, and return the evaluations of the classes that were trained."""

    def evaluate(model: MetaArch) -> dict[str, float]:
        scores: dict[str, float] = {}
        for evaluation in evaluations:
            headlines = headline_scores(evaluation.run(model))
            scores |= {f"{evaluation.dataset}/{name}": value for name, value in headlines.items()}
            if is_main:
                evaluation.discard()
        return scores

    output, is_main, name = outputs.folder, comm.is_main_process(), _config_name(outputs, False)
    if last_checkpoint(output) and not resume:
        raise InputError(f"{output} holds an earlier run: pass --resume, or set another OUTPUT_DIR")
    if is_main:
        outputs.check(CALIBRATION, *(path.name for path in _checkpoints(output)))
        check_model_folder(output / MODEL_FOLDER, outputs.inputs)
    trainer = Trainer(cfg, outputs, evaluate)
    evaluations = _evaluations(trainer.cfg, outputs)
    trainer.resume_or_load(resume)
    trains = trainer.start_iter < trainer.max_iter
    if trains:
        if is_main:
            outputs.write_text(name, cfg.dump())
        trainer.train()
    comm.synchronize()
    if (calibration := trainer.follow_weights()) and is_main:
        outputs.write_bytes(CALIBRATION, calibration.to_bytes())
    comm.synchronize()
    for config in (cfg, trainer.cfg):
        _use_last_checkpoint(config)
    if is_main and (trains or not (output / MODEL_FOLDER).exists()):
        save_model_folder(trainer.network, trainer.cfg, output / MODEL_FOLDER)
    if is_main and trains:
        outputs.write_text(name, cfg.dump())
    return evaluations


def _report(outputs: Outputs, results: list[dict[str, Any]]) -> None:
    """Write `results.json` and print the table."""
    output, (first, *later) = outputs.folder, results
    outputs.write_json("results.json", {**first, "more_datasets": later} if later else first)
    settings, hardware = first["settings"], first["environment"]["hardware"]
    runs_in = "onnxruntime" if settings["WEIGHTS"].endswith(".onnx") else settings["PRECISION"]
    print(f"\n{settings['reduction']}; {runs_in} on {hardware}")
    print_table([_row(result) for result in results])
    print("Times are per image. im/s is by the wall clock, with loading, scoring and writing.")
    if overflows := sum(result["fp16_overflows"] for result in results):
        print(f"{overflows} images overflowed fp16, and ran in fp32.")
    print(f"Results: {output / 'results.json'}  Log: {output / 'log.txt'}")


def _row(result: dict[str, Any]) -> dict[str, Any]:
    seconds = result["seconds_per_image"]
    parts = {"backbone": "backbone", "head": "head", "post": "postprocessing", "total": "total"}
    parts["scoring"] = "scoring"
    return {
        "dataset": result["dataset"],
        "images": result["images"],
        **headline_scores(result),
        **{f"{label} ms": 1000 * seconds[part] for label, part in parts.items()},
        "im/s": result["images_per_second"],
    }


def _expected_results(cfg: CfgNode) -> list[tuple[str, str, float, float]]:
    try:
        return [
            (str(task), str(metric), float(value), float(tolerance))
            for task, metric, value, tolerance in cfg.TEST.EXPECTED_RESULTS
        ]
    except (TypeError, ValueError) as error:
        raise InputError("TEST.EXPECTED_RESULTS must look like [[segm, AP, 52.1, 0.2]]") from error


def _require_expected(cfg: CfgNode, results: Mapping[str, Any]) -> None:
    for task, metric, value, tolerance in _expected_results(cfg):
        score = results[task].get(metric, math.nan) if type(results.get(task)) is dict else math.nan
        if not abs(score - value) <= tolerance:
            raise InputError(
                f"{task} {metric} is {score:.2f}, but TEST.EXPECTED_RESULTS says "
                f"{value:g} within {tolerance:g}"
            )


if __name__ == "__main__":
    main()
