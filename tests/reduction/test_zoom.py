import math

import pytest
import torch
from torch.nn import functional as F

from tests.support.helpers import close
from token_adapter.reduction import zoom as constants
from token_adapter.reduction.zoom import Zoom

BOXES = torch.tensor([[0.1, 0.7, 0.16, 0.8], [0.12, 0.2, 0.9, 0.75], [0.97, 0.0, 1.0, 0.02]])


def test_the_density_matches_a_loop():
    places, wishes = [(i + 0.5) / constants.BINS for i in range(constants.BINS)], []
    for x in places:
        total = 0
        for left, _, right, _ in BOXES.tolist():
            reach = constants.REACH * (right - left) + constants.LEAST_REACH
            total += (left - reach <= x <= right + reach) / (right - left)
        wishes.append(math.log(max(total**0.5, constants.FAR)))
    density = []
    for x in places:
        weights = [math.exp(-(((x - y) / constants.BLUR) ** 2) / 2) for y in places]
        density.append(math.exp(sum(map(float.__mul__, weights, wishes)) / sum(weights)))
    close(Zoom.on(BOXES).across.edges.diff().float(), torch.tensor(density) / sum(density), 1e-6)


@pytest.mark.parametrize("boxes", [[], [[0, 0, 1, 1]]])
@pytest.mark.parametrize("size", [(300, 37), (1, 1)])
def test_with_nothing_to_prefer_it_is_a_plain_resize(boxes, size):
    photo = torch.rand(*size, 3)
    expected = F.interpolate(photo.permute(2, 0, 1)[None], 64, mode="bilinear", antialias=True)
    square = Zoom.on(torch.tensor(boxes).view(-1, 4)).square(photo, 64)
    close(square, expected[0].permute(1, 2, 0), 1e-4)


@pytest.mark.parametrize("count", [1, 3, 500])
def test_pixels_boxes_and_masks_go_the_same_way_and_come_back(count):
    corners = torch.rand(count, 2, 2, generator=torch.Generator().manual_seed(0))
    boxes = corners.sort(dim=1).values.flatten(1) if count > 3 else BOXES[:count]
    zoom, (height, width), side = Zoom.on(boxes), (150, 400), 256
    y, x = (torch.arange(height) + 0.5) / height, (torch.arange(width) + 0.5) / width
    ramps = torch.stack(torch.broadcast_tensors(x, y[:, None]), dim=2)  # each pixel says its place
    square = zoom.square(ramps, side)
    at = 2 * zoom.boxes(boxes).view(1, -1, 2, 2) - 1
    read = F.grid_sample(square.permute(2, 0, 1)[None], at, "bilinear", "border", False)
    close(read[0].permute(1, 2, 0).flatten(1), boxes, 0.02 if count == 1 else 0.01)
    down, across = zoom.down.unzooming(side, height), zoom.across.unzooming(side, width)
    back = down @ square.permute(2, 0, 1) @ across.t()
    close(back.permute(1, 2, 0)[6:-6, 6:-6], ramps[6:-6, 6:-6], 0.001)


def test_a_small_box_grows_and_a_point_does_no_harm():
    left, top, right, bottom = Zoom.on(BOXES[:1]).boxes(BOXES[:1])[0]
    assert right - left > 3 * 0.06 and bottom - top > 3 * 0.1
    edges = Zoom.on(torch.tensor([[0.5, 0.5, 0.5, 0.5], [-3, -3, 4, 4]])).down.edges
    assert (edges.diff() > 0).all() and edges[[0, -1]].tolist() == [0, 1]
