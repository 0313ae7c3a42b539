"""Settings as a paper prints them: a column for each key, then the scores, GFLOPs and im/s."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode

from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.modeling.meta_arch import MetaArch, architecture
from token_adapter.hosts.discovery import find_backbone
from token_adapter.io.writing import Outputs
from token_adapter.measure.flops import count_gflops
from token_adapter.ops.windows import Size
from token_adapter.setting import Setting
from token_adapter.study.plot import Point, plot_points
from token_adapter.study.trial import Result

SPAN_KEYS = ("METHOD", "STAGE", "L_B", "L_M", "L_A", "R_H", "R_W", "RP_H", "RP_W")
OTHER_KEYS = ("ENCODER_R", "DEC_LAYERS", "SCALE_TEST", "ZOOM", "PRECISION")
PLOT_SUFFIXES = ("png", "pdf")


def setting_columns(cfg: CfgNode | None, model: Any) -> Record:
    """A key that plays no part is None. Of several spans, these are the first's."""
    columns = dict.fromkeys((*SPAN_KEYS, *OTHER_KEYS))
    if cfg is None or getattr(model, "is_sealed", False):
        return columns
    setting = Setting.from_config(cfg)
    values = setting.encoder_r, setting.dec_layers, setting.scale, setting.zoom, setting.precision
    columns |= {"L_M": 0, **dict(zip(OTHER_KEYS, values, strict=True))}
    for span in setting.spans[:1]:
        backbone = find_backbone(model)
        keys = span.as_keys() | {"L_A": len(backbone.stack(span.stage)) - span.end}
        keys |= {} if len(backbone.stages) > 1 else {"STAGE": None}
        columns |= {key: keys[key] for key in SPAN_KEYS}
    return columns


def published_input(cfg: CfgNode, model: MetaArch, size: Size | None = None) -> Record:
    """Return an input of random pixels, at `size` or else at that of published timings."""
    _, side = architecture(cfg).benchmarked(cfg)
    seeded = torch.Generator().manual_seed(0)
    picture = torch.randint(256, (3, *(size or (side, side))), generator=seeded, dtype=torch.uint8)
    return model.prepare.at_test_scale({"image": picture})


def published_part(cfg: CfgNode, model: Any) -> torch.nn.Module:
    return (
        model.backbone if architecture(cfg).benchmarked(cfg)[0] == "backbone" else model.network()
    )


def published_gflops(cfg: CfgNode, model: MetaArch, size: Size | None = None) -> float:
    images = model.preprocess([published_input(cfg, model, size)]).tensor
    return count_gflops(published_part(cfg, model), images)


def protocol(cfg: CfgNode, size: Size | None = None) -> str:
    scope, side = architecture(cfg).benchmarked(cfg)
    return "the {} at {} x {}".format(scope, *(size or (side, side)))


def paper_rows(
    results: Sequence[Result], columns: Sequence[Record], figures: Sequence[Record]
) -> list[Record]:
    """Join each result's keys and figures for a printed table.

    `OTHER_KEYS` that change nothing are left out. Rows whose keys are alike get their names.
    """
    idle = {"ENCODER_R": 0, "DEC_LAYERS": 0, "SCALE_TEST": 1, "ZOOM": False}
    keys = [key for key in columns[0] if {own[key] for own in columns} - {None, idle.get(key)}]
    needs_names = len({tuple(own.values()) for own in columns}) < len(columns)
    needs_names |= any(own["PRECISION"] is None for own in columns)
    return [
        ({"setting": result.name} if needs_names else {}) | {key: own[key] for key in keys} | more
        for result, own, more in zip(results, columns, figures, strict=True)
    ]


def plot_files(stem: str, scores: Sequence[str]) -> dict[str, list[str]]:
    return {s: [f"{stem}.{s.replace(' ', '_')}.{kind}" for kind in PLOT_SUFFIXES] for s in scores}


def plot_by_stage(
    outputs: Outputs,
    files: Mapping[str, Sequence[str]],
    results: Sequence[Result],
    columns: Sequence[Record],
    label: str = "{}",
) -> None:
    """Plot each score into its `files`. Where there are several stages, each is a series."""
    has_stages = len({own["STAGE"] for own in columns} - {None}) > 1
    for score, names in files.items():
        points = [Point.of(result, score) for result in results]
        for at, own in enumerate(columns):
            if has_stages and (stage := f"stage {own['STAGE']}") in points[at].label:
                series, text = f"{points[at].series}, {stage}", points[at].label
                points[at] = points[at]._replace(
                    series=series, label=text.removeprefix(f"{stage}, ")
                )
        plot_points(points, label.format(score), outputs, names)
