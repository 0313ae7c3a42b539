"""`lines`, `adaptive`, and blocks that run on groups."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import token_adapter
from tests.support import naive
from tests.support.helpers import close, shake, small_network
from token_adapter.blocks.encoder import EncoderCall, PassCache
from token_adapter.blocks.modules import SwinBlock, VitBlock
from token_adapter.blocks.queries import MergedQueries
from token_adapter.blocks.span import SpanState
from token_adapter.ops.levels import stack_levels
from token_adapter.projects.maskdino import encoder
from token_adapter.reduction import merging
from token_adapter.reduction.adaptive import group_adaptive
from token_adapter.reduction.groups import Groups
from token_adapter.reduction.lines import group_lines
from token_adapter.reduction.neighbours import normalise
from token_adapter.reduction.paper import kept_lines
from token_adapter.reduction.shrunk import Site
from token_adapter.reduction.span import Span

sides = st.integers(1, 14)
ratios = st.sampled_from([0, 0.3, 0.55, 0.9])
contents = st.sampled_from(["noise", "blank", "half blank", "not finite"])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def tokens_of(content, count):
    tokens = torch.randn(2, count, 6, generator=torch.Generator().manual_seed(count))
    if content != "noise":
        tokens[:, : count if content == "blank" else count // 2] = 0
    if content == "not finite":
        tokens[:, 0] = torch.nan
    return tokens


@given(sides, sides, st.floats(0, 1), contents)
def test_adaptive_makes_exactly_the_groups_asked_for(height, width, share, content):
    tokens, count = tokens_of(content, height * width), max(1, round(share * height * width))
    groups = group_adaptive(tokens, (height, width), count)
    for index, sizes in zip(groups.of_token, groups.sizes, strict=True):
        assert index.unique().tolist() == list(range(count))
        assert index.bincount().tolist() == sizes.flatten().tolist()
    assert torch.equal(
        group_adaptive(tokens[1:], (height, width), count).of_token, groups.of_token[1:]
    )


def test_adaptive_merges_what_is_alike_and_keeps_detail():
    tokens = torch.randn(1, 1, 1, 32) + 0.01 * torch.randn(1, 12, 12, 32)
    tokens[:, :, 8:] = torch.randn(1, 12, 4, 32)
    groups = group_adaptive(tokens.flatten(1, 2), (12, 12), 80)
    assert (groups.spread(groups.sizes).view(12, 12)[:, 8:] == 1).float().mean() > 0.95


def test_adaptive_cuts_a_blank_image_into_small_groups():
    groups = group_adaptive(torch.zeros(1, 24 * 24, 4), (24, 24), 24 * 12)
    assert groups.sizes.max() <= 4


@given(sides, sides, st.tuples(ratios, ratios))
def test_lines_equal_a_loop(height, width, r):
    tokens = tokens_of("noise", height * width)
    groups = group_lines(tokens, (height, width), r)
    rows, columns = (
        [
            int((k + 0.5) * lines / kept_lines(lines, ratio) + 1e-9)
            for k in range(kept_lines(lines, ratio))
        ]
        for lines, ratio in ((height, r[0]), (width, r[1]))
    )
    kept = [(y, x) for y in rows for x in columns]
    grid, index = tokens[1].view(height, width, -1), groups.of_token[1].view(height, width)
    for p in ((y, x) for y in range(height) for x in range(width)):
        near = [q for q in kept if max(abs(p[0] - q[0]), abs(p[1] - q[1])) <= 2]
        if near:
            assert kept[index[p]] == max(near, key=lambda q, p=p: naive.cosine(grid[p], grid[q]))
    assert groups.sizes.min() >= 1


@pytest.mark.parametrize("method", ["lines", "adaptive"])
def test_grouping_work_is_linear_in_the_tokens(method):
    class Counter(TorchDispatchMode):
        total = largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if (
                isinstance(result, torch.Tensor)
                and not function.is_view
                and not function._schema.is_mutable
            ):
                self.total, self.largest = (
                    self.total + result.numel(),
                    max(self.largest, result.numel()),
                )
            return result

    counts = []
    for side in (24, 96):
        with Counter() as counter:
            SpanState.inject(torch.randn(1, side * side, 8), Site((side, side), Span(method)))
        counts.append(torch.tensor([counter.total, counter.largest]) / side**2)
    assert (counts[1] < 1.1 * counts[0]).all()


@pytest.mark.parametrize("width", [6, 40], ids=["many groups", "few groups"])
def test_the_shared_change_equals_a_solved_ridge_and_a_loop(monkeypatch, width):
    monkeypatch.setattr(merging, "RIDGE_STEPS", 12)
    tokens, change = torch.randn(1, 42, width), torch.randn(1, 21, width)
    groups = Groups.from_leaders(torch.arange(42)[None] // 2 * 2, 21)
    normalised = normalise(tokens)[0]
    inputs, norms = normalised.view(21, 2, width).mean(dim=1), change[0].norm(dim=1)
    weighted = inputs.t() / norms.clamp(min=norms.median()) ** 2
    gram = weighted @ inputs
    matrix = torch.linalg.solve(gram + gram.diag().mean() * torch.eye(width), weighted @ change[0])
    rest = change[0] - 0.6 * inputs @ matrix
    trust = (norms.median() / norms).clamp(max=1) ** 2
    expected = tokens + 0.6 * normalised @ matrix
    for own, token in enumerate(normalised):
        missed = min(1, (token - inputs[own // 2]).norm() / token.norm()) ** 2
        near = [i for i in range(42) if max(abs(i // 7 - own // 7), abs(i % 7 - own % 7)) <= 1]
        votes = [(1, own // 2)] + [(0.5 * missed * trust[i // 2], i // 2) for i in near]
        expected[0, own] += sum(w * rest[group] for w, group in votes) / sum(w for w, _ in votes)
    close(merging.share_change(tokens, normalised[None], (6, 7), groups, change), expected, 1e-3)


@pytest.mark.parametrize("count", [40, 200], ids=["few groups", "many groups"])
def test_the_fit_does_not_magnify_rounding(count):
    """As in real features, a few directions hold most of the variance."""
    inputs, targets = torch.randn(count, 96) / torch.arange(1, 97), torch.randn(count, 96)
    nudged = inputs * (1 + 1e-7 * torch.randn_like(inputs))
    first, second = (merging._fit_ridge(rows, targets) for rows in (inputs, nudged))
    assert (first - second).norm() < 1e-5 * first.norm()


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("method", ["lines", "adaptive"])
def test_a_grouped_swin_span_equals_a_loop(method, gradients):
    blocks = shake(nn.Sequential(*(SwinBlock(8, 2, 4, shifted=i == 0) for i in range(2))))
    grid = torch.randn(1, 7, 9, 8)
    grouped = SpanState.inject(grid.flatten(1, 2), Site((7, 9), Span(method))).shrunk
    index = grouped.groups.of_token[0]

    def means_of(tokens):
        return torch.stack([tokens[index == group].mean(dim=0) for group in index.unique()])

    means = means_of(grid[0].flatten(0, 1))
    for block in blocks:
        normed = naive.pad_to(block.norm1(means)[index].view(7, 9, 8), (4, 4))
        table, shift = block.attn.relative_position_bias_table, (block.shift, block.shift)
        attended = naive.window_attention(normed, block, (4, 4), shift, table)[:7, :9]
        means = naive.finish_block(means, means_of(attended.flatten(0, 1)), block)
    expected = replace(grouped, tokens=means[None]).restore().view_as(grid)
    with torch.set_grad_enabled(gradients):
        close(token_adapter.apply(blocks, method, stage=1, l_m=2)(grid), expected)


def test_a_vit_group_counts_as_often_as_it_has_members():
    block, tokens, sizes = shake(VitBlock(8, 2)), torch.randn(1, 4, 8), torch.tensor([1, 3, 1, 2])
    expected = block(tokens.repeat_interleave(sizes, dim=1), (1, 7))[:, [0, 1, 4, 5]]
    close(block.view().attend_among(tokens, log_sizes=sizes.log()[None]), expected)


def test_a_paper_span_on_a_vit_equals_a_loop():
    block, tokens = shake(VitBlock(8, 2)), torch.randn(1, 2 + 5 * 7, 8)
    reduced, _, eject = naive.inject(tokens[0, 2:].view(5, 7, 8), (0.4, 0.3), (0.6, 0.9))
    outputs = block(torch.cat([tokens[:, :2], reduced.view(1, -1, 8)], dim=1), (3, 5))[0]
    expected = torch.cat([outputs[:2], eject(outputs[2:].view_as(reduced)).flatten(0, 1)])
    span = Span(r=(0.4, 0.3), rp=(0.6, 0.9))
    close(SpanState.inject(tokens, Site((5, 7), span)).through(block.view()).eject()[0], expected)


@pytest.mark.parametrize("sizes", [[(6, 8), (3, 4)], [(3, 4), (6, 8)]])
def test_a_merged_encoder_layer_equals_its_definition(sizes):
    levels, layer = stack_levels(sizes), shake(encoder.EncoderLayer(8, 16, 2, 2, 0.0))
    tokens, positions = torch.randn(2, 1, 60, 8)
    centres = torch.cat([level.centres("cpu") for level in levels])[None]
    call = EncoderCall(tokens, positions, centres, levels, PassCache())
    queries = MergedQueries(call, 0.5)
    groups = queries.groups
    assert groups.sizes.shape[1] == 24 + 12
    assert (levels[sizes.index((3, 4))].grid(groups.spread(groups.sizes)) == 1).all()

    average = F.normalize(F.one_hot(groups.of_token[0]).t().float(), p=1)
    means = (average.t() > 0).float() @ average  # gives each token its group's mean
    with torch.enable_grad():  # the plain implementations
        attended = layer.self_attn.bind(tokens, levels, 60)(
            means @ (tokens + positions), means @ centres
        )
        fed = layer.linear2(layer.linear1(layer.norm1(means @ tokens + attended)).relu())
    expected = layer.norm2(layer.norm1(tokens + attended) + fed)
    close(queries.run(layer.view(), call, 0), expected)


def test_encoder_reduction_is_switched_by_apply_and_remove():
    network, images = small_network(), torch.randn(2, 3, 64, 96)
    plain = network(images)["pred_masks"]
    close(token_adapter.apply(network, encoder_r=1e-6)(images)["pred_masks"], plain, 1e-3)
    assert (
        token_adapter.apply(network, encoder_r=0.5)(images)["pred_masks"] - plain
    ).abs().max() > 0.1
    close(token_adapter.remove(network)(images)["pred_masks"], plain, 0)
    with pytest.raises(token_adapter.UnsupportedModelError, match="ENCODER_R"):
        token_adapter.apply(network.backbone, encoder_r=0.5)
