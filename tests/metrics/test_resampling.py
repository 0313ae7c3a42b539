"""Resampled scores against the reference scorers, and their intervals against the truth."""

import contextlib
import io

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from token_adapter.metrics.ap import Objects, average_precision
from token_adapter.metrics.features import Features, feature_error
from token_adapter.metrics.intervals import paired_change, resampling
from token_adapter.metrics.iou import mean_iou
from token_adapter.metrics.metric import mean_of, mean_ratio
from token_adapter.metrics.pq import Segments, match_segments


def scene(random):
    """Whole-number boxes land exactly on IoU thresholds. Returns detections and labels."""
    count = random.integers(0, 7)
    corners = random.integers(0, 30, (count, 2))
    boxes = np.hstack([corners, corners + random.integers(8, 21, (count, 2))])
    classes = random.integers(0, 3, count)
    truth = Objects(*map(torch.tensor, (classes, boxes)), crowds=torch.rand(count) < 0.15)
    copied = random.integers(0, max(count, 1), 3 * count)
    boxes = boxes[copied] + random.integers(-2, 3, (len(copied), 4))
    classes = np.where(random.random(len(copied)) < 0.8, classes[copied], 3 * (copied % 2))
    return Objects(*map(torch.tensor, (classes, boxes, random.random(len(copied))))), truth


def pycocotools_ap(scenes):
    def listed(objects, image, **more):
        for index, (x0, y0, x1, y1) in enumerate(objects.boxes.tolist()):
            own = {key: values[index].item() for key, values in more.items()}
            own |= {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": 1, "image_id": image}
            yield own | {"category_id": int(objects.classes[index])}

    labels = [a for i, (_, t) in enumerate(scenes) for a in listed(t, i, iscrowd=t.crowds)]
    found = [a for i, (f, _) in enumerate(scenes) for a in listed(f, i, score=f.scores)]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(scenes))],
        "categories": [{"id": index} for index in range(4)],
        "annotations": [one | {"id": index + 1} for index, one in enumerate(labels)],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        scorer = COCOeval(truth, truth.loadRes(found), "bbox")
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return 100 * scorer.stats[0]


def test_resampled_ap_equals_pycocotools_on_the_same_multiset_of_images():
    random, metric = np.random.default_rng(0), average_precision()
    scenes = [scene(random) for _ in range(24)]
    found, truth = next(pair for pair in scenes if len(pair[1].classes) > 4)
    # 100 wrong detections of one class push its right ones past the limit.
    extra = (
        truth.classes[:1].repeat(100),
        torch.tensor([[90, 90, 99, 99]] * 100),
        1 + torch.rand(100),
    )
    scenes.append((Objects(*map(torch.cat, zip(found, extra, strict=False))), truth))
    counts = resampling(len(scenes), 3)
    ours = metric.score([metric.match(*pair) for pair in scenes], counts)
    assert 5 < ours[0] < 80 and counts[0].eq(1).all() and counts.sum(dim=1).eq(25).all()
    assert ours[0] == pytest.approx(pycocotools_ap(scenes), abs=1e-4)
    for score, row in zip(ours[1:], counts[1:].long(), strict=True):
        drawn = [pair for pair, count in zip(scenes, row, strict=True) for _ in range(count)]
        assert score == pytest.approx(pycocotools_ap(drawn), abs=1e-4)


def test_miou_equals_a_loop():
    predicted, truth = torch.randint(0, 4, (5, 6, 7)), torch.randint(-1, 3, (5, 6, 7))
    metric, counts = mean_iou(), torch.tensor([[1, 1, 1, 1, 1], [0, 3, 0, 1, 1]])
    ours = metric.score(
        [metric.match(*pair) for pair in zip(predicted, truth, strict=True)], counts
    )
    for score, row in zip(ours, counts, strict=True):
        a, b = predicted.repeat_interleave(row, 0), truth.repeat_interleave(row, 0)
        a, b = a[b >= 0], b[b >= 0]
        ious = [((a == k) & (b == k)).sum() / ((a == k) | (b == k)).sum() for k in range(3)]
        assert score == pytest.approx(100 * np.mean(ious))  # class 3 is only predicted


def test_pq_of_a_case_worked_by_hand():
    truth = torch.tensor([[1, 1, 1, 1, 0, 2, 2, 3, 3, 3, 4, 4, 0, 0]])
    found = torch.tensor([[0, 5, 5, 5, 5, 6, 0, 7, 7, 0, 8, 8, 9, 9]])
    tally = match_segments(
        Segments(found, {5: 0, 6: 0, 7: 0, 8: 2, 9: 0}),
        Segments(truth, {1: 0, 2: 0, 3: 0, 4: 1}, crowds=[3]),
    )
    # Class 0: 5 hits at 3/4, 6 reaches only 1/2, 7 lies in a crowd and 9 in the void.
    assert mean_ratio([tally], torch.ones(1, 1)) == pytest.approx((75 / 2 + 0 + 0) / 3)


def covered(metric, first, second, images, trials):
    """Return how often the intervals of samples hold the change over the whole population."""
    everything, hits = torch.ones(1, len(first)), 0
    truth = metric.score(second, everything) - metric.score(first, everything)
    counts = resampling(images, 64)
    for drawn in torch.randint(len(first), (trials, images)).tolist():
        scores = (metric.score([own[i] for i in drawn], counts) for own in (second, first))
        change = paired_change(*scores, images)
        hits += change.low <= truth <= change.high
    return hits / trials


def test_intervals_of_a_mean_cover_the_truth():
    metric = mean_of("IoU", lambda values, _: values)
    before = [60 + 20 * torch.randn(1) + torch.randn(n) for n in torch.randint(1, 9, (3000,))]
    after = [values - 1 + 3 * torch.randn(1) + torch.randn(len(values)) for values in before]
    tallies = ([metric.match(values, None) for values in own] for own in (before, after))
    assert 0.92 <= covered(metric, *tallies, images=30, trials=600) <= 0.975


def test_intervals_of_ap_cover_the_truth():
    random, metric = np.random.default_rng(1), average_precision()
    scenes = [scene(random) for _ in range(1200)]
    worse = [(f._replace(boxes=f.boxes + 0.6 * torch.randn(f.boxes.shape)), t) for f, t in scenes]
    tallies = ([metric.match(*pair) for pair in own] for own in (scenes, worse))
    assert 0.91 <= covered(metric, *tallies, images=30, trials=150) <= 0.99


def test_too_few_images_give_no_interval():
    change = paired_change(torch.tensor([5.0, 5, 5]), torch.tensor([1.0, 1, 1]), 3)
    assert (change.change, change.high, change.within_noise) == (4, float("inf"), None)


def test_feature_error_equals_its_definition():
    unreduced, reduced = 1 + torch.randn(2, 2, 5, 40) * torch.arange(1, 6)[:, None]
    pooled = torch.cat(list(unreduced), dim=1)
    mean, deviation = pooled.mean(1, keepdim=True), pooled.std(1, keepdim=True, correction=0)
    pairs = zip((reduced - mean) / deviation, (unreduced - mean) / deviation, strict=True)
    expected = np.mean([(a - b).norm() / b.norm() for a, b in pairs])

    metric = feature_error(lambda table: Features([table.view(1, 5, 5, 8)]))
    tallies = [metric.match(a, metric.as_truth(b)) for a, b in zip(reduced, unreduced, strict=True)]
    assert metric.score(tallies, torch.ones(1, 2)) == pytest.approx(expected, rel=1e-4)
