"""MaskDINO in half precision, on the way that a GPU takes: its memory is not widened."""

import pytest
import torch

from tests.support.helpers import close, error, shake, small_network
from token_adapter.ops import backend, norms
from token_adapter.ops.levels import stack_levels
from token_adapter.patch.apply import apply_setting
from token_adapter.projects.maskdino.pixel_decoder import Encoded
from token_adapter.setting import Setting


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setattr(backend, "TUNED_DEVICE", "none")
    with torch.no_grad():
        yield


def encoded(memory):
    return Encoded(memory, stack_levels([(60, 60)]), None)


def test_what_reads_every_token_is_in_half_precision():
    network, images = small_network(), torch.randn(1, 3, 64, 96)
    head = network.sem_seg_head
    expected = head.pixel_decoder(network.backbone(images))
    apply_setting(network, Setting(precision="fp16"))
    half = head.pixel_decoder(network.backbone(images))
    assert half.memory.dtype == half.mask_features.dtype == torch.float16
    assert error(half.memory, expected.memory) < 5e-3
    assert {layer.weight.dtype for layer in head.predictor.value_projections()} == {torch.float16}
    assert {output.dtype for output in network(images).values()} == {torch.float32}


def test_proposals_that_half_precision_ties_are_ranked_as_in_float32():
    decoder = small_network().sem_seg_head.predictor
    decoder.class_embed.bias += 30  # where fp16 has steps of 1 / 64
    memory = torch.randn(4, 3600, 32).half()
    expected = decoder.propose(encoded(memory.float()))
    assert not torch.equal(decoder._score(memory).topk(9).indices, expected.tokens)
    close(decoder.propose(encoded(memory)), expected)


def test_an_overflow_in_the_proposals_scores_reaches_the_outputs():
    decoder = small_network().sem_seg_head.predictor
    decoder.enc_output.weight *= 2**15  # which the norm after it undoes, in float32
    memory = torch.randn(1, 3600, 32).half()
    assert decoder.propose(encoded(memory.float())).content.isfinite().all()
    assert decoder.propose(encoded(memory)).content.isnan().all()


@pytest.mark.parametrize("scale", [0.01, 2000])
def test_a_gpus_group_norm_keeps_half_precision_at_any_scale(monkeypatch, scale):
    monkeypatch.setattr(backend, "wants_triton", lambda _: True)
    norm, grid = shake(torch.nn.GroupNorm(4, 32)), (scale * (3 + torch.randn(2, 9, 7, 32))).half()
    normalised = norms.group_norm(grid, norm)
    assert normalised.dtype == torch.float16
    close(normalised.float(), norm(grid.float().permute(0, 3, 1, 2)).permute(0, 2, 3, 1), 2e-3)
