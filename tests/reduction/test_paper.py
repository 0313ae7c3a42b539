import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import token_adapter
from tests.support import naive
from tests.support.helpers import close, shake
from token_adapter.blocks.modules import SwinBlock
from token_adapter.reduction.paper import NORMAL, REPRESENTATIVE, UNIQUE, eject, inject, kept_lines

ratios = st.sampled_from([0, 0.1, 0.3, 0.5, 0.55, 0.95])
shares = st.sampled_from([0, 0.6, 0.9, 1])


@given(
    st.integers(1, 9),
    st.integers(1, 9),
    st.tuples(ratios, ratios),
    st.tuples(shares, shares),
    st.sampled_from([1.0, 0.5, -1.0]),
    st.integers(0, 2),
    st.integers(0, 2),
)
def test_injector_and_ejector_equal_a_loop(height, width, r, rp, threshold, below, right):
    shape = 2, height + below, width + right
    grids = torch.randn(*shape, 6, generator=torch.Generator().manual_seed(height * width))
    real = torch.zeros(shape, dtype=torch.bool)
    real[:, :height, :width] = True
    injection = inject(grids, r, rp, real)
    outputs = torch.randn_like(injection.tokens)
    restored = eject(outputs, injection, threshold)
    for index, grid in enumerate(grids):
        reduced, is_real, undo = naive.inject(grid, r, rp, (height, width))
        close(injection.tokens[index][is_real], reduced[is_real])
        close(restored[index][real[index]], undo(outputs[index], threshold)[real[index]])


def test_rounding_is_half_to_even():
    assert kept_lines(30, 0.55) == 14
    assert kept_lines(12, 0.3) == 8


def test_ties_go_to_the_lower_index():
    injection = inject(torch.ones(1, 4, 2, 3), (0.25, 0), (0.6, 1), torch.ones(1, 4, 2) > 0)
    assert injection.labels[0, :, 0].tolist() == [REPRESENTATIVE, REPRESENTATIVE, UNIQUE, NORMAL]
    assert injection.destination[0].tolist() == [0, 1, 2, 3, 4, 5, 0, 0]


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    "size, l_b, l_m, r, threshold",
    [
        ((10, 10), 0, 3, (0.3, 0.3), 1.0),
        ((11, 9), 1, 2, (0.4, 0.2), 1.0),  # padded, oblong windows, starts on a shifted block
        ((7, 12), 0, 2, (0, 0.6), 0.3),  # one axis alone, with blocks after the span
        ((3, 2), 1, 1, (0.3, 0.3), 1.0),  # smaller than a window
        ((6, 7), 0, 2, (0.9, 0.9), 1.0),  # one token per window
    ],
)
def test_a_swin_span_equals_a_loop(size, l_b, l_m, r, threshold, gradients):
    blocks = shake(nn.Sequential(*(SwinBlock(8, 2, 5, shifted=i % 2 == 1) for i in range(3))))
    grids = torch.randn(2, *size, 8)
    with torch.no_grad():
        spans = [
            naive.paper_span(grid, blocks[l_b : l_b + l_m], r, (0.9, 1.0), threshold)
            for grid in blocks[:l_b](grids)
        ]
        expected = blocks[l_b + l_m :](torch.stack(spans))
    token_adapter.apply(blocks, stage=1, l_b=l_b, l_m=l_m, r=r, eject_threshold=threshold)
    with torch.set_grad_enabled(gradients):
        close(blocks(grids), expected)
