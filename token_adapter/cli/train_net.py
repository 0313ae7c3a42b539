"""What train_net.py runs."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import default_argument_parser
from detectron2.utils import comm

from token_adapter.cli.console import headline_metrics, logging_to, print_table, short_errors
from token_adapter.cli.user_modules import add_import_argument, import_user_modules
from token_adapter.d2 import load_config, load_model
from token_adapter.d2.evaluation.running import Evaluation
from token_adapter.d2.launch import Cluster, launch
from token_adapter.d2.training.trainer import Trainer
from token_adapter.errors import InputError
from token_adapter.files import write_json, write_text
from token_adapter.modeling.meta_arch import MetaArch

logger = logging.getLogger(__name__)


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
    with logging_to(output / (f"log.rank{rank}.txt" if rank else "log.txt")):
        logger.info("Config:\n%s", cfg.dump())
        if args.eval_only and not cfg.DATASETS.TEST:
            raise InputError("DATASETS.TEST is empty")
        folder = output / "inference"
        evaluations = [Evaluation(cfg, name, folder / name) for name in cfg.DATASETS.TEST]
        if not args.eval_only:
            _train(cfg, evaluations, args.resume)
        if (args.resume or not args.eval_only) and (output / "last_checkpoint").exists():
            cfg.MODEL.WEIGHTS = str(output / (output / "last_checkpoint").read_text().strip())
        if evaluations:
            model = load_model(cfg)
            results = [evaluation.run(model) for evaluation in evaluations]
            if comm.is_main_process():
                _report(cfg, results)


def _train(cfg: CfgNode, evaluations: list[Evaluation], resume: bool) -> None:
    def evaluate(model: MetaArch) -> dict[str, float]:
        return {
            f"{evaluation.dataset}/{name}": value
            for evaluation in evaluations
            for name, value in headline_metrics(evaluation.run(model)).items()
        }

    output = Path(cfg.OUTPUT_DIR)
    if not resume and (output / "last_checkpoint").exists():
        raise InputError(f"{output} holds an earlier run: pass --resume, or set another OUTPUT_DIR")
    trainer = Trainer(cfg, evaluate)
    trainer.resume_or_load(resume)
    if comm.is_main_process():
        write_text(output / "config.yaml", cfg.dump())
    if trainer.start_iter < trainer.max_iter:
        trainer.train()
    comm.synchronize()


def _report(cfg: CfgNode, results: list[dict[str, Any]]) -> None:
    """Write `results.json` and print the table."""
    output = Path(cfg.OUTPUT_DIR)
    first, *others = results
    write_text(output / "config.yaml", cfg.dump())
    write_json(output / "results.json", {**first, "more_datasets": others} if others else first)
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
