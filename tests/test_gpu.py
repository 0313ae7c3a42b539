"""What needs a GPU: its results against a CPU's, CUDA graphs, and training. No Detectron2."""

import copy
from functools import partial

import pytest
import torch
from helpers import METHODS, close, reduce, shake, small_network, small_swin
from test_hosts import SWINS, VITS

import token_adapter
from token_adapter import compiling
from token_adapter.measure.profile import profile_pass
from token_adapter.ops.backend import shape_cache
from token_adapter.ops.linear import set_precision
from token_adapter.projects.maskdino.training.criterion import Criterion, Recipe
from token_adapter.projects.maskdino.training.losses import Target

DEVICE = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def exact_and_without_gradients(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


def reduced(model, method, size, **settings):
    reduce(model, method, lambda: model(torch.randn(2, 3, *size)), l_m=4, **settings)
    return model


def error(actual, expected):
    return (actual.cpu().float() - expected).norm() / expected.norm()


@pytest.mark.parametrize("method", METHODS)
def test_maskdino_gives_what_a_cpu_gives_eagerly_and_replayed(method):
    network = reduced(small_network(), method, (96, 128), encoder_r=0.5)
    eager, replayed = (copy.deepcopy(network).to(DEVICE) for _ in range(2))
    compiling.use_graphs(replayed, compiled=False, replayed=True)
    inputs = [torch.randn(2, 3, *size).to(DEVICE) for size in [(96, 128), (128, 64)] * 2]
    results = [replayed(images) for images in inputs]  # no later pass may overwrite one
    assert len(replayed.backbone.forward._graphs) == len(replayed.sem_seg_head.forward._graphs) == 2
    for images, result in zip(inputs, results, strict=True):
        close(result, eager(images), 2e-3)
    on_gpu, on_cpu = (
        model.sem_seg_head(model.backbone(x))[1]
        for model, x in ((eager, images), (network, images.cpu()))
    )
    assert error(on_gpu, on_cpu) < 2e-3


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
@pytest.mark.parametrize("name", ["OWL-ViT", "SAM"])
def test_our_towers_replay_in_both_precisions(name, method):
    from token_adapter.projects.owl.network import Tower as OwlTower
    from token_adapter.projects.sam.network import Tower as SamTower

    model = shake(VITS[name][0]())
    tower = SamTower(model.vision_encoder) if name == "SAM" else OwlTower(model.vision_model)
    first, second = torch.randn(2, 1, 3, 112, 112)
    reduce(tower.eval(), method, lambda: tower(first), l_m=2)
    expected = tower(second)
    compiling.replay(tower.to(DEVICE))
    tower(first.to(DEVICE))
    assert error(tower(second.to(DEVICE)), expected) < 2e-3 and tower.forward._graphs
    set_precision(getattr(tower.vision, "encoder", tower.vision).layers, torch.float16)
    assert error(tower(second.to(DEVICE)), expected) < 0.3


def test_replaying_follows_settings_weights_and_hooks():
    eager, images, seen = small_swin().to(DEVICE), torch.randn(1, 3, 90, 110).to(DEVICE), []
    replayed = copy.deepcopy(eager)
    compiling.replay(replayed)
    for change in (
        lambda model: None,
        lambda model: token_adapter.apply(model, "lines", l_m=4),
        lambda model: model.norm3.weight.data.mul_(2),
        token_adapter.remove,
        lambda model: set_precision(model, torch.float16),
        lambda model: model.norm3.register_forward_hook(lambda *call: seen.append(call)),
    ):
        change(eager), change(replayed)
        close(replayed(images), eager(images), 1e-3)
    assert len(seen) == 2


def test_a_cuda_graph_keeps_the_tables_that_it_reads():
    @shape_cache
    def table(value):
        return torch.full((64,), value, device=DEVICE)

    table(-1.0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = table(-1.0) + table(-2.0)
    assert (table(-2.0) == -2).all()
    for value in range(100):
        table(float(value))
    graph.replay()
    assert (result == -3).all()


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
