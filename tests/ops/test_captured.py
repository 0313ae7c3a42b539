"""What lets the networks be captured: no reads from the device, one graph, ONNX."""

import json
import runpy

import numpy as np
import pytest
import timm
import torch

import token_adapter
from tests.support.helpers import METHODS, close, reduce, shake, small_network, small_swin
from token_adapter.projects.maskdino.decoder import Decoder
from token_adapter.projects.maskdino.network import Head, Network
from token_adapter.projects.maskdino.pixel_decoder import PixelDecoder
from token_adapter.projects.maskdino.swin import Swin

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("method", METHODS)
def test_no_value_is_read_back_from_the_device(method):
    """Tensors on the meta device have no values, so any read raises."""
    network = small_network()
    reduce(network, method, lambda: network(torch.randn(1, 3, 96, 160)), l_m=4, encoder_r=0.5)
    outputs = network.to("meta")(torch.empty(2, 3, 96, 160, device="meta"))
    assert outputs["pred_masks"].shape == (2, 9, 24, 40)


@pytest.mark.parametrize("method", METHODS)
def test_the_reduced_backbone_compiles_as_one_graph(method):
    torch.compiler.reset()
    model, graphs = small_swin(), []
    reduce(model, method, lambda: model(torch.randn(1, 3, 90, 110)), l_b=1, l_m=2)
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
    blocks = torch.nn.Sequential(*small_swin().layers[2].blocks[:2])
    first, second = torch.randn(2, 1, 6, 9, 32)
    reduce(blocks, method, lambda: blocks(first), stage=1, l_m=2)
    torch.onnx.export(blocks.eval(), (first,), tmp_path / "span.onnx", input_names=["images"])
    session = onnxruntime.InferenceSession(tmp_path / "span.onnx")
    close(torch.from_numpy(session.run(None, {"images": second.numpy()})[0]), blocks(second))


def test_torch_exports_a_reduced_timm_vit_with_its_defaults(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = shake(timm.models.VisionTransformer(48, 8, embed_dim=16, depth=2, num_heads=2))
    first, second = torch.randn(2, 1, 3, 48, 48)
    with torch.enable_grad():
        torch.onnx.export(
            token_adapter.apply(model, "adaptive", l_m=1), (first,), tmp_path / "m.onnx"
        )
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (logits,) = session.run(None, {session.get_inputs()[0].name: second.numpy()})
    close(torch.from_numpy(logits), model(second), 1e-3)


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
