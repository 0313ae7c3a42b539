"""What needs a GPU: its results and gradients against a CPU's. No Detectron2."""

from functools import partial

import pytest
import torch

import token_adapter
from tests.support.helpers import METHODS, error, reduce, reduced, shake, small_network, small_swin
from tests.support.libraries import SWINS, VITS
from token_adapter.measure.profile import profile_pass
from token_adapter.projects.maskdino.training.criterion import Criterion, Recipe
from token_adapter.projects.maskdino.training.losses import Target

DEVICE = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def exact_and_without_gradients(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["timm, any size", "SwinModel", "DINOv3", "OWL-ViT", "SAM"])
def test_hosts_give_what_a_cpu_gives(name, method):
    build, run, size = SWINS[name] if name in SWINS else (*VITS[name], (112, 224))
    model, images = shake(build()), torch.randn(2, 3, *size)
    reduce(model, method, lambda: run(model, images), l_m=2)
    expected = run(model, images)
    assert error(run(model.to(DEVICE), images.to(DEVICE)), expected) < 2e-3
    with torch.autocast(DEVICE):  # rounding may merge other tokens
        assert error(run(model, images.to(DEVICE)), expected) < 0.3


@pytest.mark.parametrize("method", METHODS)
def test_gradients_are_those_on_a_cpu(method):
    model, images = reduced(small_swin(), method, (96, 128)), torch.randn(2, 3, 96, 128)
    gradients = []
    for device in ("cpu", DEVICE):
        with torch.enable_grad():
            loss = model.to(device)(images.to(device))["res5"].sin().mean()
        gradients.append(torch.autograd.grad(loss, model.patch_embed.proj.weight)[0])
    assert error(gradients[1], gradients[0]) < 2e-3


def test_under_autocast_every_parameter_gets_a_gradient():
    network, criterion = small_network().to(DEVICE).train(), Criterion(5, Recipe())
    labels = torch.tensor([1]), torch.full((1, 4), 0.4), torch.rand(1, 64, 64) > 0.5, torch.ones(1)
    head, targets = network.sem_seg_head, [Target(*(part.to(DEVICE) for part in labels))]
    with torch.enable_grad():
        with torch.autocast(DEVICE):
            encoded = head.pixel_decoder(network.backbone(torch.randn(1, 3, 64, 64).to(DEVICE)))
            losses = criterion(head.predictor, encoded, targets)
        sum(losses.values()).backward()
    for name, parameter in network.named_parameters():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), name


def test_a_profile_finds_the_reduction():
    model = token_adapter.apply(small_swin(), "adaptive", l_m=4).to(DEVICE)
    run = partial(model, torch.randn(1, 3, 96, 128).to(DEVICE))
    run()
    profile = profile_pass(model, run)
    assert 0.05 < profile.reduction_share < 0.95
    assert profile.peak_bytes > sum(parameter.nbytes for parameter in model.parameters())
