"""Small models and datasets that the tests share."""

import json
from pathlib import Path

import torch

import token_adapter
from token_adapter.hosts.discovery import find_backbone
from token_adapter.projects.maskdino.decoder import Decoder
from token_adapter.projects.maskdino.network import Head, Network
from token_adapter.projects.maskdino.pixel_decoder import PixelDecoder
from token_adapter.projects.maskdino.swin import Swin
from token_adapter.setting import Setting

ROOT = Path(__file__).parents[2]
METHODS = ("paper", "lines", "adaptive", "focus")

TINY_YAML = """
_BASE_: {base}
MODEL:
  WEIGHTS: {weights}
  DEVICE: cpu
  BACKBONE: {{WEIGHTS: ""}}
  SWIN: {{EMBED_DIM: 16, DEPTHS: [2, 2, 4, 2], NUM_HEADS: [1, 2, 2, 4], WINDOW_SIZE: 4}}
  SEM_SEG_HEAD: {{CONVS_DIM: 32, MASK_DIM: 32, DIM_FEEDFORWARD: 64, TRANSFORMER_ENC_LAYERS: 1}}
  MaskDINO:
    HIDDEN_DIM: 32
    NHEADS: 2
    DIM_FEEDFORWARD: 64
    DEC_LAYERS: 2
    NUM_OBJECT_QUERIES: 20
    DN_NUM: 12
    TRAIN_NUM_POINTS: 256
DATASETS: {{TRAIN: [tiny_scenes], TEST: [tiny_scenes]}}
DATALOADER: {{NUM_WORKERS: 0}}
INPUT: {{MIN_SIZE_TEST: 96, IMAGE_SIZE: 96}}
SOLVER: {{IMS_PER_BATCH: 2, WARMUP_ITERS: 0}}
TEST: {{DETECTIONS_PER_IMAGE: 20}}
SEED: 0
"""

QUICK_TRAINING = [
    "MODEL.WEIGHTS",
    "",
    "MODEL.BACKBONE.FREEZE_AT",
    5,
    "DATALOADER.CACHE_FEATURES",
    True,
]
QUICK_TRAINING += ["SOLVER.IMS_PER_BATCH", 1, "SOLVER.BASE_LR", 0.004]
QUICK_TRAINING += ["SOLVER.MAX_ITER", 300, "SOLVER.STEPS", [260]]

TINY_VARIANT = """
dataset_kwargs: {dataset: ade20k, normalization: vit}
inference_kwargs: {im_size: 48, window_size: 48, window_stride: 32}
net_kwargs:
  d_model: 64
  decoder: {name: mask_transformer, n_layers: 1}
  image_size: !!python/tuple [48, 48]
  n_cls: 150
  n_heads: 2
  n_layers: 4
  patch_size: 8
"""


def shake(module, spread=0.2):
    """Move every parameter off its initial value, so that no zero or one hides a fault."""
    with torch.no_grad():
        for parameter in module.parameters():
            scale = spread if parameter.dim() <= 1 else parameter[0].numel() ** -0.5
            parameter.add_(scale * torch.randn_like(parameter))
    return module.eval()


def small_swin(window=4, **options):
    return shake(Swin(8, (2, 2, 4, 2), (1, 2, 2, 4), window, **options))


def reduce(model, method, run, **settings):
    """Like `apply`, for any method. `run` makes a pass to calibrate on."""
    if method == "focus":
        settings["calibration"] = calibration_of(model, run)
    return token_adapter.apply(model, method, **settings)


def calibration_of(model, run):
    def importance(_):
        sizes = []
        first = find_backbone(model).stages[0][0]
        with first.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))):
            run()
        return torch.rand(sizes[0], 5, 7)

    stages = range(1, len(find_backbone(model).stages) + 1)
    return token_adapter.calibrate(model, [None], importance, stages)


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def small_network(**decoder_options):
    backbone = small_swin()
    encoder = PixelDecoder(backbone.channels, width=32, hidden=32, heads=2, depth=2, mask_width=32)
    decoder = Decoder(5, queries=9, width=32, hidden=32, depth=2, mask_width=32, **decoder_options)
    return Network(backbone, shake(Head(encoder, decoder))).eval()


def evaluate(config, folder, *options):
    """Run `train_net.py --eval-only`, and return its results."""
    from token_adapter.cli import train_net  # needs Detectron2

    arguments = ["--eval-only", "--config-file", config, "OUTPUT_DIR", folder, *options]
    train_net.main(list(map(str, arguments)))
    return json.loads((folder / "results.json").read_text())


def error(actual, expected):
    return (actual.cpu().float() - expected).norm() / expected.norm()


def reduced(model, method, size, **settings):
    reduce(model, method, lambda: model(torch.randn(2, 3, *size)), l_m=4, **settings)
    return model


def command(*words):
    from token_adapter import cli

    cli.main(list(map(str, words)))


def spans_from_config(cfg):
    return list(Setting.from_config(cfg).spans)


def score_outputs(evaluation, outputs):
    """Score one of Detectron2's outputs for each record, as a run would."""
    from token_adapter.d2.modeling.result import Result

    entries = [
        evaluation.entry(record, Result.from_output(output), evaluation.metrics())
        for record, output in zip(evaluation.records, outputs, strict=True)
    ]
    scores = evaluation.conclude(entries.__getitem__)
    del scores["seconds_per_image"], scores["fp16_overflows"]
    return scores


def unchanged(model):
    return lambda item: model([item])[0]
