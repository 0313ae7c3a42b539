"""transformers' SAM 2, run through our blocks, against transformers."""

from unittest import mock

import pytest
import torch

import token_adapter
from tests.support.helpers import METHODS, close, reduce
from tests.support.hub_models import small_sam2
from token_adapter import InputError
from token_adapter.blocks import hiera
from token_adapter.hosts.discovery import find_backbone
from token_adapter.ops import int8
from token_adapter.patch.apply import apply_setting
from token_adapter.setting import Setting

IMAGES = torch.randn(2, 3, 128, 160, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def features(model):
    return torch.cat([one.flatten() for one in model.vision_encoder(IMAGES).fpn_hidden_states])


@pytest.mark.parametrize("method", METHODS)
def test_each_stage_is_exact_at_r_0_and_reduced_above(method):
    model = small_sam2()
    expected = features(model)
    for stage, depth in enumerate([1, 2, 3, 1], start=1):
        reduce(model, method, lambda: features(model), stage=stage, l_m=depth, r=0)
        close(features(model), expected, 5e-4)
        reduce(model, method, lambda: features(model), stage=stage, l_m=depth, r=0.4)
        assert 1e-3 < (features(model) - expected).norm() / expected.norm() < 1.5
    close(features(token_adapter.remove(model)), expected, 0)


def test_a_block_that_pools_joins_no_span():
    model = small_sam2()
    backbone, blocks = find_backbone(model), model.vision_encoder.backbone.blocks
    assert backbone.between == [blocks[1], blocks[4], blocks[8]]
    assert backbone.stack(3) == [*blocks[5:8]]
    with pytest.raises(InputError, match="stage 3 has 3 blocks, after the one that pools"):
        token_adapter.apply(model, l_m=4)


@pytest.mark.parametrize("rows", [100, 10**6])
def test_every_block_runs_on_our_operations_and_in_int8(rows, monkeypatch):
    monkeypatch.setattr(hiera, "PIECE_ROWS", rows)
    model = small_sam2()
    expected, blocks = features(model), model.vision_encoder.backbone.blocks
    with mock.patch.object(type(blocks[0]), "forward", side_effect=AssertionError):
        close(features(apply_setting(model, Setting(every_block=True))), expected, 5e-4)
        rounded = features(token_adapter.apply(model, precision="int8"))
    assert all(int8.is_enabled(block.mlp.proj_in) for block in blocks)
    assert 1e-4 < (rounded - expected).norm() / expected.norm() < 0.2
