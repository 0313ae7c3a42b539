"""`accelerate`, on a clock that counts the rows that go through the blocks."""

import logging

import pytest
import torch
import transformers

import token_adapter
from tests.support.helpers import shake
from tests.support.libraries import SWINS, VITS
from token_adapter import InputError
from token_adapter.blocks.view import View
from token_adapter.hosts.discovery import find_backbone
from token_adapter.measure import timer
from token_adapter.ops import int8
from token_adapter.patch.apply import setting_of
from token_adapter.study.examples import noise_pass

IMAGES = torch.randn(1, 3, 80, 80, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model(monkeypatch):
    """A row costs 1 in our block, and 1.25 in the library's. The grid has 100, in 6 blocks."""
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32, "patch_size": 8}
    config = transformers.ViTConfig(image_size=80, num_hidden_layers=6, **sizes)
    model, now, finish = shake(transformers.ViTModel(config)), [0.0], View.finish

    def spend(rows):
        now[0] += rows

    monkeypatch.setattr(View, "finish", lambda v, x, a: spend(x.shape[1] - 1) or finish(v, x, a))
    monkeypatch.setattr(timer, "clock", lambda: now[0])
    monkeypatch.setattr(type(model.layers[0]), "forward", lambda _, x, *a, **k: spend(125) or x)
    return model


def test_tuned_blocks_alone_are_used_when_they_are_enough(model):
    assert token_adapter.accelerate(model, speedup=1.2) is model
    assert setting_of(model).every_block and not setting_of(model).spans
    assert not any("forward" in vars(part) for part in token_adapter.remove(model).modules())


@pytest.mark.parametrize("speedup, blocks", [(1.3, 1), (1.55, 3), (2.5, 6)])
def test_it_reduces_no_more_than_is_needed_and_says_what_that_costs(model, caplog, speedup, blocks):
    with caplog.at_level(logging.INFO):
        token_adapter.accelerate(model.train(), speedup)
    (span,) = setting_of(model).spans
    assert (span.method, span.l_m, span.r, model.training) == ("adaptive", blocks, (0.3, 0.3), True)
    assert f"{750 / (600 - 51 * blocks):.2f}x, timed on ViTModel at 80 x 80: 1.25x" in caplog.text
    assert "on OWL-ViT, adaptive changed box AP by -" in caplog.text


def test_a_wish_out_of_reach_is_refused_and_changes_nothing(model):
    before = setting_of(token_adapter.apply(model, l_m=1))
    with pytest.raises(InputError, match=r"9x is out of reach here: .* gives 7\.81x"):
        token_adapter.accelerate(model, 9, precision="int8")
    assert setting_of(model) == before and not int8.is_enabled(model)
    with pytest.raises(InputError, match="1 or more"):
        token_adapter.accelerate(model, float("nan"))


def test_photos_and_an_importance_bring_focus_and_remove_undoes_int8(model):
    def importance(images):
        return model(images).last_hidden_state[0, 1:, 0].view(10, 10).relu()

    token_adapter.accelerate(model, 1.6, [IMAGES, -IMAGES], importance, precision="int8")
    assert setting_of(model).spans[0].method == "focus" and int8.is_enabled(model)
    assert not int8.is_enabled(token_adapter.remove(model))


@torch.no_grad()
@pytest.mark.parametrize("name", [*SWINS, *VITS])
def test_every_host_can_be_timed_without_photos(name):
    model, seen = (SWINS | VITS)[name][0]().eval(), []
    backbone = find_backbone(model)
    with backbone.stages[-1][-1].register_forward_hook(lambda *_: seen.append(1)):
        noise_pass(model, backbone)[0]()
    assert seen == [1]
