"""Our MaskDINO against outputs that were recorded from the original."""

import json
import runpy

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment

from token_adapter.d2 import load_config
from token_adapter.d2.checkpoint.weights import load_weights
from token_adapter.d2.modeling.build import build_untrained

NAMES = [
    "swinl_instance",
    "swinl_panoptic",
    "r50_instance",
    "r50_instance_mask2box",
    "r50_panoptic",
    "r50_ade20k_semantic",
]


def close(actual, expected, tolerance):
    np.testing.assert_allclose(np.asarray(actual), expected, atol=tolerance, rtol=0)


def sampled(channels_last):
    return channels_last[0].permute(2, 0, 1)[::7, ::3, ::3]


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_matches_the_original(test_data, name):
    stem = test_data / "reference/maskdino" / name
    expected = dict(np.load(f"{stem}.npz"))
    manifest = json.loads(stem.with_suffix(".keys.json").read_text())
    make_weights = runpy.run_path(str(test_data / "reference/make_checkpoint.py"))[
        "make_state_dict"
    ]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    model = build_untrained(load_config(f"{stem}.yaml", ["MODEL.DEVICE", device]))
    load_weights(model, make_weights(manifest, int(expected["seed"])), name)
    assert model.state_dict().keys() == manifest.keys()

    height, width = expected["output_size"].tolist()
    image = torch.from_numpy(expected["image"]).permute(2, 0, 1)
    inputs = [{"image": image, "height": height, "width": width}]
    check_network(model, model.preprocess(inputs).tensor, expected)
    (output,) = model(inputs)
    assert ("instances" in output) == ("instance_scores" in expected)
    assert ("panoptic_seg" in output) == ("panoptic_map" in expected)
    assert ("sem_seg" in output) == ("semantic_labels" in expected)
    if "instances" in output:
        check_instances(output["instances"].to("cpu"), expected)
    if "panoptic_seg" in output:
        check_panoptic(*output["panoptic_seg"], expected)
    if "sem_seg" in output:
        scores = output["sem_seg"].cpu()
        close(scores[:, ::20, ::20], expected["semantic_scores"], 2e-3)
        assert (scores.argmax(dim=0).numpy() != expected["semantic_labels"]).sum() <= 20


def check_network(model, images, expected):
    features = model.backbone(images)
    for name, feature in features.items():
        close(feature[0, ::7, ::3, ::3].cpu(), expected[name], 5e-4)
    encoded = model.sem_seg_head.pixel_decoder(features)
    for index, level in enumerate(encoded.levels):
        close(sampled(level.grid(encoded.memory)).cpu(), expected[f"encoder_{index}"], 5e-4)
    close(sampled(encoded.mask_features).cpu(), expected["mask_features"], 5e-4)

    raw = {key: value[0].cpu() for key, value in model.network()(images).items()}
    ours = torch.cdist(torch.from_numpy(expected["pred_logits"]), raw["pred_logits"]).argmin(dim=1)
    assert len(ours.unique()) == len(raw["pred_logits"])
    close(raw["pred_logits"][ours], expected["pred_logits"], 2e-3)
    close(raw["pred_boxes"][ours], expected["pred_boxes"], 1e-4)
    close(raw["pred_masks"][ours, ::5, ::5], expected["pred_masks"], 1e-2)

    decoder = model.sem_seg_head.predictor
    proposals = decoder.propose(encoded)
    close(decoder.first_queries(encoded, proposals)[1][0, ours].cpu(), expected["init_boxes"], 1e-4)
    if proposals is not None:
        tokens = torch.arange(encoded.memory.shape[1])[None]
        reversed_levels = torch.cat([lv.grid(tokens).flatten() for lv in encoded.levels[::-1]])
        chosen = reversed_levels[expected["query_index"].astype(np.int64)]
        assert proposals.tokens[0, ours].tolist() == chosen.tolist()


def check_instances(instances, expected):
    assert len(instances) == len(expected["instance_scores"])
    boxes, scores = instances.pred_boxes.tensor.numpy(), instances.scores.numpy()
    cost = np.abs(expected["instance_boxes"][:, None] - boxes).sum(axis=2)
    cost += 1e3 * (expected["instance_classes"][:, None] != instances.pred_classes.numpy())
    cost += np.abs(expected["instance_scores"][:, None] - scores)
    ours = linear_sum_assignment(cost)[1]
    assert instances.pred_classes[ours].tolist() == expected["instance_classes"].tolist()
    close(boxes[ours], expected["instance_boxes"], 0.02)
    assert instances.pred_masks.dtype == torch.bool
    masks = np.unpackbits(expected["instance_masks"], axis=-1, count=instances.image_size[1])
    differing = (instances.pred_masks[ours].numpy() != masks).sum(axis=(1, 2))
    assert differing.sum() <= 100
    allowed = 1e-3 + differing / np.maximum(masks.sum(axis=(1, 2)), 1)
    assert (np.abs(scores[ours] - expected["instance_scores"]) <= allowed).all()


def check_panoptic(ids, segments, expected):
    ids, truth = ids.cpu().numpy(), expected["panoptic_map"]
    renumber = np.zeros(len(segments) + 1, dtype=int)
    rows = []
    for segment in segments:
        renumber[segment["id"]] = np.bincount(truth[ids == segment["id"]]).argmax()
        rows.append([renumber[segment["id"]], segment["category_id"], segment["isthing"]])
    assert sorted(rows) == sorted(expected["panoptic_segments"].tolist())
    assert (renumber[ids] != truth).sum() <= 20
