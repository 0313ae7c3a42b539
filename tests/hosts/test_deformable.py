"""Other libraries' deformable models on our operations, beside their own code."""

import copy
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import token_adapter
from tests.support import deformable
from tests.support.deformable import (
    CheckoutHead,
    deformable_detr,
    grounding_dino,
    mask2former,
    oneformer,
    padded_batch,
)
from tests.support.helpers import close, error, shake
from token_adapter import UnsupportedModelError
from token_adapter.blocks import encoder, queries
from token_adapter.hosts.discovery import encoder_layers
from token_adapter.ops import backend, int8, self_check
from token_adapter.patch.apply import setting_of
from token_adapter.projects.maskdino.pixel_decoder import PixelDecoder

FAMILIES = {
    "Mask2Former": mask2former,
    "OneFormer": oneformer,
    "Grounding DINO": grounding_dino,
    "Deformable DETR": deformable_detr,
}
VARIANTS = {
    "Mask2Former on a ResNet": partial(mask2former, "resnet", pre_norm=True),
    "MM Grounding DINO": partial(grounding_dino, family="MMGroundingDino"),
    "5 levels, 3 and 2 points, GELU": partial(
        grounding_dino,
        num_feature_levels=5,
        encoder_n_points=3,
        decoder_n_points=2,
        activation_function="gelu",
    ),
    "1 level, many queries": partial(
        deformable_detr, "resnet", (4,), num_feature_levels=1, encoder_n_points=1, num_queries=30
    ),
    "two stages": partial(
        deformable_detr, two_stage=True, with_box_refine=True, two_stage_num_proposals=7
    ),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(backend, "_ran", set())
    for module in (encoder, queries):
        monkeypatch.setattr(module, "PIECE_QUERIES", 200)
    with torch.no_grad():
        yield


def outputs(model, **options):
    """Return every tensor of the output, for a padded batch."""
    return tree_leaves(dict(model(**padded_batch(model), **options)))


def memory(model):
    """Return what the encoder's last layer makes."""
    seen = []
    with encoder_layers(model)[-1].register_forward_hook(lambda *call: seen.append(call[2])):
        outputs(model)
    return tree_leaves(seen)[0]


def shadowed(model):
    return [name for name, module in model.named_modules() if "forward" in vars(module)]


@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_a_padded_batch_equals_the_librarys_and_remove_restores_it(name, monkeypatch, caplog):
    model = (FAMILIES | VARIANTS)[name]()
    keys, expected = list(model.state_dict()), outputs(model, output_hidden_states=True)
    token_adapter.apply(model)
    with monkeypatch.context() as patch:
        patch.delattr(F, "grid_sample")
        close(outputs(model, output_hidden_states=True), expected)
    assert "own code" not in caplog.text and list(model.state_dict()) == keys
    close(outputs(token_adapter.remove(model), output_hidden_states=True), expected, 0)
    assert not shadowed(model)


@pytest.mark.parametrize("name", FAMILIES)
def test_training_has_the_librarys_dropout_and_gradients(name):
    def gradients(model):
        torch.manual_seed(1)
        with torch.enable_grad():
            tensors = [tensor for tensor in outputs(model) if tensor.requires_grad]
            sum(tensor.nan_to_num(0, 0, 0).sin().mean() for tensor in tensors).backward()
        return {
            key: weight.grad for key, weight in model.named_parameters() if weight.grad is not None
        }

    model = FAMILIES[name](dropout=0.1).train()
    ours = token_adapter.apply(copy.deepcopy(model))
    close(gradients(ours), gradients(model), 1e-3)
    assert encoder_layers(ours)[0].self_attn.sampling_offsets.weight.grad.any()


@pytest.mark.parametrize("name", FAMILIES)
def test_attention_weights_are_the_librarys(name):
    model = FAMILIES[name](attn_implementation="eager")
    expected = outputs(model, output_attentions=True)
    close(outputs(token_adapter.apply(model), output_attentions=True), expected)


def test_hooks_run_in_the_librarys_code_unless_that_would_drop_the_setting(caplog):
    model = deformable_detr()
    encoder_layers(model)[0].mlp.fc1.register_forward_hook(lambda *call: -call[2])
    weights = []
    attention = model.model.decoder.layers[0].encoder_attn
    attention.register_forward_hook(lambda *call: weights.append(call[2][1]))
    expected = outputs(model)
    close(outputs(token_adapter.apply(model)), expected)
    close(weights[1], weights[0])
    assert "a hook on its mlp.fc1" in caplog.text
    with pytest.raises(UnsupportedModelError, match=r"a hook on its mlp\.fc1"):
        outputs(token_adapter.apply(model, encoder_r=0.5))


def test_a_kernel_that_the_library_installed_is_no_hook(caplog):
    model = grounding_dino()
    expected = outputs(model)
    for name, module in model.named_modules():
        if name.endswith("_attn.attn"):
            module.forward = lambda *_: pytest.fail("our sampling runs in its place")
    close(outputs(token_adapter.apply(model)), expected)
    assert "own code" not in caplog.text


@pytest.mark.parametrize("precision, bound", [("int8", 0.1), ("bf16", 0.05), ("fp16", 0.01)])
@pytest.mark.parametrize("name", ["Mask2Former on a ResNet", "Grounding DINO"])
def test_a_lower_precision_reaches_the_encoder(name, precision, bound):
    model = (FAMILIES | VARIANTS)[name]()
    expected = memory(model)
    actual = memory(token_adapter.apply(model, precision=precision))
    assert actual.dtype == torch.float32 and 1e-5 < error(actual, expected) < bound
    assert int8.is_enabled(encoder_layers(model)[0]) == (precision == "int8")
    close(memory(token_adapter.remove(model)), expected, 0)


def test_a_model_that_was_loaded_in_half_precision_runs():
    model = mask2former()
    expected, images = memory(model), padded_batch(model)["pixel_values"].bfloat16()
    seen = []
    encoder_layers(model)[-1].register_forward_hook(lambda *call: seen.append(call[2][0]))
    token_adapter.apply(model.bfloat16(), encoder_r=1e-6)(images)
    assert seen[0].dtype == torch.bfloat16 and error(seen[0], expected) < 0.1


@pytest.mark.parametrize("name", FAMILIES)
def test_encoder_r_merges_queries(name):
    model = FAMILIES[name]()
    expected = memory(model)
    close(memory(token_adapter.apply(model, encoder_r=1e-6)), expected)
    merged = memory(token_adapter.apply(model, encoder_r=0.5))
    assert 0.01 < error(merged, expected) < 0.6
    with torch.enable_grad():  # the plain form
        close(memory(model), merged)


@pytest.mark.parametrize("reentrant", [False, True])
def test_merged_queries_train_under_checkpointing(reentrant):
    model, gradients = token_adapter.apply(deformable_detr(dropout=0.0), encoder_r=0.5).train(), []
    for _ in range(2):
        model.zero_grad()
        with torch.enable_grad():
            model(**padded_batch(model)).logits.square().mean().backward()
        gradients.append(encoder_layers(model)[0].mlp.fc1.weight.grad)
        model.model.encoder.gradient_checkpointing_enable({"use_reentrant": reentrant})
    close(*gradients)


def test_focus_stops_queries_where_layers_follow_each_other():
    def calibration_of(model):
        return token_adapter.calibrate(
            model, [None], lambda _: outputs(model) and torch.rand(2, 5, 7)
        )

    model = mask2former("resnet")
    expected, apply = memory(model), partial(token_adapter.apply, method="focus")
    calibration = calibration_of(model)
    close(memory(apply(model, encoder_r=1e-6, calibration=calibration)), expected)
    assert (
        0.01 < error(memory(apply(model, encoder_r=0.5, calibration=calibration)), expected) < 0.6
    )
    model = grounding_dino()
    with pytest.raises(UnsupportedModelError, match="focus cannot predict its queries"):
        apply(model, encoder_r=0.5, calibration=calibration_of(model))


@pytest.mark.filterwarnings("ignore:the setting is saved")
def test_a_setting_is_saved_loaded_and_copied(tmp_path):
    model = token_adapter.apply(mask2former(), "lines", l_m=1, encoder_r=0.5, precision="int8")
    expected = outputs(model)
    model.save_pretrained(tmp_path)
    loaded = token_adapter.load_setting(type(model).from_pretrained(tmp_path), tmp_path)
    close(outputs(loaded), expected, 0)
    twin = copy.deepcopy(model)
    encoder_layers(model)[0].fc1.weight.zero_()
    close(outputs(twin), expected, 0)


def wrap_a_projection(attention):
    attention.value_proj = nn.Sequential(attention.value_proj)


def subclass(attention):
    attention.__class__ = type("Gated", (type(attention),), {})


def add_a_gate(attention):
    attention.gate = nn.Parameter(torch.ones(1))


@pytest.mark.parametrize("part", ["encoder.layers.1.self_attn", "decoder.layers.1.encoder_attn"])
@pytest.mark.parametrize(
    "change, cause",
    [(wrap_a_projection, "Sequential"), (subclass, "Gated"), (add_a_gate, "skip its gate")],
)
def test_a_variant_is_refused_by_name_and_left_as_it_came(part, change, cause):
    model = deformable_detr()
    change(model.model.get_submodule(part))
    with pytest.raises(UnsupportedModelError, match=cause):
        token_adapter.apply(model, precision="int8")
    assert not shadowed(model) and not int8.is_enabled(model)
    assert setting_of(model) == token_adapter.Setting()


def test_another_activation_or_family_is_refused_by_name():
    with pytest.raises(UnsupportedModelError, match="activation, SiLU"):
        token_adapter.apply(deformable_detr(activation_function="silu"))
    with torch.device("meta"):
        model = transformers.RTDetrV2Model(transformers.RTDetrV2Config(decoder_layers=1))
    with pytest.raises(UnsupportedModelError, match="RTDetrV2MultiscaleDeformableAttention"):
        token_adapter.apply(model)


@pytest.mark.parametrize("gradients", [False, True])
def test_a_checkout_needs_no_compiled_op(gradients, monkeypatch):
    head = CheckoutHead()
    expected = head()
    monkeypatch.delattr(deformable.MSDeformAttn, "sample")
    with torch.set_grad_enabled(gradients):
        close(token_adapter.apply(head)(), expected)
    assert [name for name in shadowed(head) if "attn" not in name] == ["layers.0", "layers.1"]
    with head.layers[0].linear1.register_forward_hook(lambda *_: None):  # so its own code runs
        close(head(), expected)
    assert 0.01 < error(token_adapter.apply(head, encoder_r=0.5)(), expected) < 1


def test_a_forks_layer_keeps_its_own_code_around_our_attention():
    head = CheckoutHead()
    head.layers[0].activation = nn.SiLU()
    expected = head()
    close(token_adapter.apply(head)(), expected)
    assert shadowed(head) == ["layers.0.self_attn", "layers.1", "layers.1.self_attn", "cross_attn"]


def test_a_fork_that_keeps_the_names_but_computes_otherwise_is_refused(monkeypatch):
    def nearest(_, grid, location):
        return F.grid_sample(grid, 2 * location[:, None] - 1, "nearest", align_corners=False)[
            :, :, 0
        ].mT

    def pre_norm(self, src, pos, reference_points, spatial_shapes, level_start_index, padding_mask):
        return src + self.self_attn(
            self.norm1(src), reference_points, src, spatial_shapes, level_start_index
        )

    monkeypatch.setattr(deformable.MSDeformAttn, "sample", nearest)
    with pytest.raises(UnsupportedModelError, match=r"MSDeformAttn .* not that of the original"):
        token_adapter.apply(CheckoutHead())
    monkeypatch.delattr(deformable.MSDeformAttn, "sample")  # as without the compiled op
    monkeypatch.setattr(deformable.CheckoutLayer, "forward", pre_norm)
    with pytest.raises(UnsupportedModelError, match=r"CheckoutLayer .* not that of the original"):
        token_adapter.apply(head := CheckoutHead())
    assert not shadowed(head)


def test_attach_takes_a_checkout_with_nothing_reduced(monkeypatch):
    get_cfg = pytest.importorskip("detectron2.config").get_cfg
    from token_adapter import d2

    head, cfg = CheckoutHead(), get_cfg()
    expected = head()
    monkeypatch.delattr(deformable.MSDeformAttn, "sample")
    d2.add_token_adapter_config(cfg)
    close(d2.attach(head, cfg)(), expected)


def test_the_gpu_kernels_take_padding_and_references_by_level(monkeypatch):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("this runs the kernels in Triton's interpreter")
    head = CheckoutHead()
    del head.layers[1]  # the interpreter is slow
    expected = head()
    monkeypatch.setattr(backend, "TUNED_DEVICE", "none")
    monkeypatch.setattr(backend, "KERNEL_DEVICE", "cpu")
    monkeypatch.setattr(self_check, "passes", lambda *_: True)
    assert error(token_adapter.apply(head, precision="fp16")(), expected) < 5e-3
    assert {"deformable attention: Triton", "layer norm: Triton"} <= {
        *backend.implementations_used()
    }


@pytest.mark.parametrize("share", [0.0, 1e-6])
def test_our_encoders_stream_stays_in_half_precision(share):
    model = shake(PixelDecoder({"res2": 8, "res3": 8}, width=32, hidden=64, depth=2))
    features = {"res2": torch.randn(2, 8, 12, 14), "res3": torch.randn(2, 8, 6, 7)}
    expected, streams = model(features).memory, []
    for layer in encoder_layers(model):
        layer.register_forward_hook(lambda *call: streams.append(call[2].dtype))
    actual = token_adapter.apply(model, precision="fp16", encoder_r=share)(features).memory
    assert streams == [torch.float16] * 2 and error(actual, expected) < 3e-3


def test_an_encoder_compiles_as_one_graph():
    model = token_adapter.apply(mask2former("resnet"), encoder_r=0.5)
    pixel_decoder = model.model.pixel_level_module.decoder
    features = [torch.randn(1, 8, 16 >> level, 24 >> level) for level in range(4)]
    expected = pixel_decoder(features).mask_features
    compiled = torch.compile(pixel_decoder, fullgraph=True, backend="eager")
    close(compiled(features).mask_features, expected)
