"""What lets the networks be captured: no reads from the device, one graph, ONNX."""

import copy
import json
import runpy
from functools import partial

import numpy as np
import pytest
import torch
from helpers import close, small_network, small_swin

import token_adapter
from token_adapter import compiling
from token_adapter.measure.profile import profile_pass
from token_adapter.ops.backend import shape_cache
from token_adapter.ops.linear import set_precision
from token_adapter.projects.maskdino.decoder import Decoder
from token_adapter.projects.maskdino.network import Head, Network
from token_adapter.projects.maskdino.pixel_decoder import PixelDecoder
from token_adapter.projects.maskdino.swin import Swin
from token_adapter.settings import METHODS

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("method", METHODS)
def test_no_value_is_read_back_from_the_device(method):
    """Tensors on the meta device have no values, so any read raises."""
    network = token_adapter.apply(small_network(), method, l_m=4, encoder_r=0.5).to("meta")
    outputs = network(torch.empty(2, 3, 96, 160, device="meta"))
    assert outputs["pred_masks"].shape == (2, 9, 24, 40)


@pytest.mark.parametrize("method", METHODS)
def test_the_reduced_backbone_compiles_as_one_graph(method):
    torch.compiler.reset()
    model, graphs = token_adapter.apply(small_swin(), method, l_b=1, l_m=2), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for images in torch.randn(2, 1, 3, 90, 110):
        close(compiled(images), model(images))
    assert len(graphs) == 1
    token_adapter.remove(model)  # and a changed setting is not served the old graph
    close(compiled(images), model(images))


def test_the_head_compiles_as_one_graph():
    torch.compiler.reset()
    network, graphs = token_adapter.apply(small_network(), encoder_r=0.5), []
    head, features = network.sem_seg_head, network.backbone(torch.randn(1, 3, 64, 96))
    compiled = torch.compile(head, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    close(compiled(features), head(features), 1e-3)
    assert len(graphs) == 1


@pytest.mark.parametrize("method", METHODS)
def test_the_exported_file_regroups_each_image(method, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    from token_adapter.exporting import export_onnx

    blocks = torch.nn.Sequential(*small_swin().layers[2].blocks[:2])
    token_adapter.apply(blocks, method, stage=1, l_m=2)
    first, second, third = torch.randn(3, 1, 6, 9, 32)
    assert export_onnx(blocks, first, second, tmp_path / "span.onnx")["tokens"] < 1e-4
    session = onnxruntime.InferenceSession(tmp_path / "span.onnx")
    close(torch.from_numpy(session.run(None, {"images": third.numpy()})[0]), blocks(third))


@needs_gpu
@pytest.mark.parametrize("method", METHODS)
def test_a_gpu_gives_what_a_cpu_gives_eagerly_and_replayed(method, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    network = token_adapter.apply(small_network(), method, l_m=4, encoder_r=0.5)
    eager, replayed = copy.deepcopy(network).cuda(), copy.deepcopy(network).cuda()
    compiling.use_graphs(replayed, compiled=False, replayed=True)
    inputs = [torch.randn(2, 3, *size) for size in [(96, 128), (128, 64)] * 2]
    results = [replayed(images.cuda()) for images in inputs]  # no later pass may overwrite one
    assert len(replayed.backbone.forward._graphs) == len(replayed.sem_seg_head.forward._graphs) == 2
    for images, result in zip(inputs, results, strict=True):
        close(result, eager(images.cuda()), 2e-3)
    close(eager.backbone(images.cuda())["res5"].cpu(), network.backbone(images)["res5"], 2e-3)


@needs_gpu
def test_replaying_follows_settings_weights_and_hooks():
    eager, images, seen = small_swin().cuda(), torch.randn(1, 3, 90, 110, device="cuda"), []
    replayed = copy.deepcopy(eager)
    compiling.replay(replayed)
    for change in (
        lambda model: None,
        lambda model: token_adapter.apply(model, "lines", l_m=4),
        lambda model: model.norm3.weight.data.mul_(2),
        lambda model: set_precision(model, torch.float16),
        token_adapter.remove,
        lambda model: model.norm3.register_forward_hook(lambda *call: seen.append(call)),
    ):
        change(eager), change(replayed)
        close(replayed(images), eager(images), 2e-2)
    assert len(seen) == 2


@needs_gpu
def test_a_cuda_graph_keeps_the_tables_that_it_reads():
    @shape_cache
    def table(value):
        return torch.full((64,), value, device="cuda")

    table(-1.0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = table(-1.0) + table(-2.0)
    assert (table(-2.0) == -2).all()
    for value in range(100):
        table(float(value))
    graph.replay()
    assert (result == -3).all()


@needs_gpu
@pytest.mark.parametrize("method", METHODS)
def test_gradients_on_a_gpu_are_those_on_a_cpu(method):
    model, images = token_adapter.apply(small_swin(), method, l_m=4), torch.randn(2, 3, 96, 128)
    gradients = []
    for device in ("cpu", "cuda"):
        with torch.enable_grad():
            loss = model.to(device)(images.to(device))["res5"].sin().mean()
        gradients.append(torch.autograd.grad(loss, model.patch_embed.proj.weight)[0].cpu())
    assert (gradients[1] - gradients[0]).norm() < 1e-3 * gradients[0].norm()


@needs_gpu
def test_a_profile_on_a_gpu_finds_the_reduction():
    model = token_adapter.apply(small_swin(), "adaptive", l_m=4).cuda()
    run = partial(model, torch.randn(1, 3, 96, 128, device="cuda"))
    run()
    profile = profile_pass(model, run)
    assert 0.05 < profile.reduction_share < 0.95
    assert profile.peak_bytes > sum(parameter.nbytes for parameter in model.parameters())


@needs_gpu
@pytest.mark.parametrize(
    "name, classes, boxes", [("instance", 80, "bitmask"), ("panoptic", 133, "no")]
)
def test_swin_large_on_a_gpu_matches_the_original(test_data, monkeypatch, name, classes, boxes):
    """Built from plain arguments, so that it runs without Detectron2."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    stem = test_data / f"reference/maskdino/swinl_{name}"
    make_weights = runpy.run_path(str(test_data / "reference/make_checkpoint.py"))[
        "make_state_dict"
    ]
    weights = make_weights(json.loads(stem.with_suffix(".keys.json").read_text()))
    del weights["criterion.empty_weight"]
    backbone = Swin(192, (2, 2, 18, 2), (6, 12, 24, 48), 12)
    network = Network(
        backbone, Head(PixelDecoder(backbone.channels), Decoder(classes, box_style=boxes))
    )
    network.load_state_dict(weights)
    expected = {key: torch.from_numpy(value) for key, value in np.load(f"{stem}.npz").items()}
    image = (expected["image"] - torch.tensor([123.675, 116.28, 103.53])).permute(2, 0, 1)
    image = image / torch.tensor([58.395, 57.12, 57.375]).view(3, 1, 1)
    image = torch.nn.functional.pad(image, (0, -image.shape[2] % 32, 0, -image.shape[1] % 32))
    raw = {k: v[0].cpu() for k, v in network.cuda().eval()(image[None].cuda()).items()}
    ours = torch.cdist(expected["pred_logits"], raw["pred_logits"]).argmin(dim=1)
    assert (raw["pred_logits"][ours] - expected["pred_logits"]).abs().max() < 2e-3
    assert (raw["pred_boxes"][ours] - expected["pred_boxes"]).abs().max() < 1e-4
    assert (raw["pred_masks"][ours, ::5, ::5] - expected["pred_masks"]).abs().max() < 1e-2
