import copy
import pickle
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

import token_adapter
from tests.support.helpers import close, error, reduce, shake, small_swin
from tests.support.libraries import VITS, last_state
from token_adapter import InputError, UnsupportedModelError
from token_adapter.blocks.span import SpanState
from token_adapter.calibration import folding
from token_adapter.patch.apply import applied_to, apply_setting, setting_of
from token_adapter.patch.forwards import SpanForward, token_map

METHODS = "paper", "lines", "adaptive"  # test_focus.py has the one that is calibrated

EVERY_STAGE = {
    "stage": 3,
    "l_m": 4,
    "more_spans": [{"stage": stage, "l_m": 2} for stage in (1, 2, 4)],
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def images():
    pictures = torch.randn(2, 3, 75, 106)
    pictures[:, :, 40:] = 0  # equal tokens, as the padding of a batch makes
    return pictures


def test_no_blocks_is_the_unreduced_model(images):
    model = small_swin()
    expected = model(images)
    close(token_adapter.apply(model, l_b=2, l_m=0)(images), expected, 0)


@pytest.mark.parametrize("method", METHODS)
def test_ratio_zero_through_the_reduced_path_is_the_unreduced_model(images, method):
    model = small_swin()
    expected = model(images)
    token_adapter.apply(model, method, r=(0, 0), **EVERY_STAGE)
    with mock.patch.object(SpanState, "inject", wraps=SpanState.inject) as shrink:
        close(model(images), expected)
    assert shrink.call_count == 4


@pytest.mark.parametrize("method", METHODS)
def test_each_image_is_reduced_on_its_own(method):
    model, images = token_adapter.apply(small_swin(), method, l_m=4), torch.randn(3, 3, 100, 150)
    close(model(images)["res5"], torch.cat([model(one[None])["res5"] for one in images]), 1e-3)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("size", [(32, 32), (8, 700), (64, 64)])
def test_blank_and_tiny_images_give_finite_features(method, size):
    model = token_adapter.apply(small_swin(), method, **EVERY_STAGE)
    assert all(feature.isfinite().all() for feature in model(torch.zeros(1, 3, *size)).values())


@pytest.mark.parametrize("method", METHODS)
def test_gradients_reach_the_reduced_blocks_and_those_before(images, method):
    model = token_adapter.apply(small_swin(drop_path_rate=0.01), method, l_b=1, l_m=2).train()
    with torch.enable_grad():
        sum(feature.square().mean() for feature in model(images).values()).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


def test_applying_again_replaces_and_remove_restores(images):
    model = small_swin()
    keys, plain = list(model.state_dict()), model(images)
    late = token_adapter.apply(copy.deepcopy(model), stage=4, l_m=2)(images)
    token_adapter.apply(model, **EVERY_STAGE)
    assert list(model.state_dict()) == keys
    assert not torch.allclose(model(images)["res2"], plain["res2"], atol=0.01)
    close(token_adapter.apply(model, stage=4, l_m=2)(images), late, 0)
    close(token_adapter.remove(model)(images), plain, 0)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_reduced_and_uses_its_own_weights(images, duplicate):
    model = token_adapter.apply(small_swin(), l_m=4)
    expected, twin = model(images), duplicate(model)
    for parameter in model.parameters():
        parameter.zero_()
    close(twin(images), expected, 0)


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"stage": 0}, "STAGE"),
        ({"stage": 5}, "STAGE"),
        ({"l_b": 2, "l_m": 3}, r"2 \+ 3, but stage 3 has 4"),
        ({"l_b": -1}, "L_B"),
        ({"l_m": 1.5}, "L_M"),
        ({"r": (1, 0)}, "R_H"),
        ({"r": (0, float("nan"))}, "R_W"),
        ({"rp": (0.5, 1.1)}, "RP_W"),
        ({"eject_threshold": 2}, "EJECT_THRESHOLD"),
        ({"method": "tome"}, "METHOD"),
        ({"l_m": 2, "more_spans": [{"l_b": 1}]}, "overlap"),
        ({"more_spans": [{"blocks": 1}]}, "BLOCKS"),
    ],
)
def test_bad_settings_are_named_and_change_nothing(images, settings, cause):
    model = token_adapter.apply(small_swin(), l_m=1)
    expected = model(images)
    with pytest.raises(InputError, match=cause):
        token_adapter.apply(model, **settings)
    close(model(images), expected, 0)


def test_a_model_without_transformer_blocks_is_refused():
    with pytest.raises(UnsupportedModelError, match="Conv2d cannot be reduced"):
        token_adapter.apply(nn.Conv2d(3, 3, 1), l_m=1)


@pytest.mark.parametrize("given", [{"method": "paper"}, {"method": "adaptive"}, {"r": (0.3, 0.3)}])
def test_a_method_or_a_ratio_without_blocks_warns(given, recwarn):
    token_adapter.apply(small_swin())
    token_adapter.apply(small_swin(), l_m=1, **given)
    assert not recwarn.list
    with pytest.warns(UserWarning, match="nothing is reduced"):
        token_adapter.apply(small_swin(), **given)


def test_restoring_plainly_adds_each_groups_change():
    block, grid = small_swin().layers[2].blocks[:1], torch.randn(1, 6, 8, 32)
    token_adapter.apply(block, "adaptive", stage=1, l_m=1, restore="plain")
    groups, change = token_map(block, lambda: block[0](grid)).groups, (block[0](grid) - grid)[0]
    for number in groups.unique():
        own = change[groups == number]
        close(own, own[:1].expand_as(own))
    assert len(groups.unique()) == 24 and change.abs().mean() > 0.1


@pytest.mark.parametrize("method", METHODS)
def test_our_swin_runs_a_span_itself_and_as_its_blocks_would(images, method):
    model = token_adapter.apply(
        small_swin(), method, l_b=1, l_m=2, more_spans=[{"l_b": 0, "l_m": 1}]
    )
    with mock.patch.object(SpanForward, "__call__", side_effect=AssertionError):
        own = model(images)
    for block in model.layers[2].blocks:
        block.register_forward_hook(lambda *_: None)
    close(own, model(images), 0)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "int8"])
def test_remove_takes_a_precision_back_bit_for_bit(images, precision):
    model = shake(VITS["ViTModel"][0]())
    weights, expected = copy.deepcopy(model.state_dict()), last_state(model, images)
    token_adapter.apply(model, "lines", l_m=1, r=0, precision=precision)
    assert 0 < error(last_state(token_adapter.apply(model), images), expected) < 0.1
    close(token_adapter.remove(model).state_dict(), weights, 0)
    close(last_state(model, images), expected, 0)


def test_weights_that_were_loaded_in_a_low_precision_stay():
    model, other = token_adapter.apply(small_swin(), precision="bf16"), small_swin()
    model.load_state_dict(other.state_dict())
    close(token_adapter.remove(model).state_dict(), other.state_dict(), 0.01)


def replicas(model, count):
    """Do what `torch.nn.parallel.replicate` does, which needs GPUs."""
    made = {
        part: [part._replicate_for_data_parallel() for _ in range(count)]
        for part in model.modules()
    }
    for part, own in made.items():
        for index, replica in enumerate(own):
            replica._modules.update({k: m and made[m][index] for k, m in part._modules.items()})
            for name, weight in part._parameters.items():
                setattr(replica, name, None if weight is None else weight.clone())
    return made[model]


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("method", ["lines", "focus"])
@pytest.mark.parametrize("name", ["ours", "timm ViT"])
def test_a_replica_runs_its_own_modules(name, method, gradients):
    model = small_swin() if name == "ours" else shake(VITS[name][0]())
    images = torch.randn(1, 3, 64, 96)
    reduce(model, method, lambda: model(images), l_b=1, l_m=2)
    apply_setting(
        model, replace(setting_of(model), every_block=True), applied_to(model).calibration
    )
    expected, (first, second) = model(images), replicas(model, 2)
    for part in (*model.modules(), *first.modules()):
        if isinstance(part, nn.Linear | nn.Conv2d):
            part.__class__ = Unusable
    with torch.set_grad_enabled(gradients), mock.patch.object(folding, "check_weights"):
        close(second(images), expected, 1e-3)


class Unusable(nn.Module):
    weight = property(lambda _: pytest.fail("this layer is another device's"))
