"""OWL-ViT's and SAM's AP in int8 on 60 COCO photos, beside that of an earlier checkout's int8.

    python -m benchmarks.int8_scores CHECKOUT FOLDER

It needs what `int8_errors` does. FOLDER keeps the evaluations, and none is repeated. The earlier
checkout gets AVX2 alone, since it may reorder its weights in every call with newer instructions.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from torch import Tensor

from benchmarks.saving import save_results
from token_adapter.metrics.ap import Objects, box_overlaps, match_objects, resampled_ap
from token_adapter.metrics.intervals import paired_change, resampling

PHOTOS = 60
SCORES = {"owl": "box AP", "sam": "mask AP"}


def evaluate(checkout: Path, model: str, output: Path, **variables: str) -> str:
    """Return the file of the predictions."""
    if not (output / "results.json").exists():
        command = [sys.executable, "train_net.py", "--eval-only"]
        command += ["--config-file", f"coco/{model}/vit_base", "MODEL.DEVICE", "cpu"]
        command += ["MODEL.PRECISION", "int8", "TEST.MAX_IMAGES", str(PHOTOS)]
        command += ["OUTPUT_DIR", str(output.absolute())]
        subprocess.run(command, cwd=checkout, env=os.environ | variables, check=True)
    return str(output / "inference/coco_2017_val/coco_instances_results.json")


def objects_in(coco: COCO, image: int, with_masks: bool) -> Objects:
    annotations = coco.imgToAnns[image]

    def column(key: str) -> Tensor:
        return torch.tensor([annotation.get(key, 0) for annotation in annotations])

    corners, sides = column("bbox").view(-1, 4).chunk(2, dim=1)
    boxes = torch.cat([corners, corners + sides], dim=1)
    masks = [*map(coco.annToRLE, annotations)] if with_masks else None
    return Objects(column("category_id"), boxes, column("score"), column("iscrowd"), masks)


def mask_overlaps(detected: Objects, truth: Objects) -> Tensor:
    overlaps = coco_masks.iou(detected.masks, truth.masks, truth.is_crowd.tolist())
    return torch.tensor(overlaps).view(len(detected.classes), len(truth.classes))


def resampled_scores(labels: COCO, predictions: str, with_masks: bool) -> Tensor:
    results, tallies = labels.loadRes(predictions), []
    overlaps = mask_overlaps if with_masks else box_overlaps
    for image in sorted(labels.imgs)[:PHOTOS]:
        detected, truth = (objects_in(coco, image, with_masks) for coco in (results, labels))
        tallies.append(match_objects(detected, truth, overlaps(detected, truth)))
    return resampled_ap(tallies, resampling(PHOTOS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("folder", type=Path)
    args, rows = parser.parse_args(), list[dict[str, Any]]()
    labels = COCO(
        Path(os.environ["DETECTRON2_DATASETS"], "coco/annotations/instances_val2017.json")
    )
    for model, score in SCORES.items():
        files = (
            evaluate(Path.cwd(), model, args.folder / "now" / model),
            evaluate(
                args.checkout, model, args.folder / "earlier" / model, ONEDNN_MAX_CPU_ISA="AVX2"
            ),
        )
        now, earlier = (resampled_scores(labels, file, score == "mask AP") for file in files)
        change = paired_change(now, earlier, PHOTOS)
        figures = {"earlier": float(earlier[0]), **change._asdict()}
        rounded = {name: round(figure, 2) for name, figure in figures.items()}
        rows.append({"model": model, "metric": score, "photos": PHOTOS, **rounded})
    save_results("int8_scores", rows)


if __name__ == "__main__":
    main()
