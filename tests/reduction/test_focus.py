"""`focus` and its calibration."""

import copy
import json
import re

import pytest
import timm
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import token_adapter
from tests.support.helpers import (
    calibration_of,
    close,
    command,
    evaluate,
    shake,
    small_network,
    small_swin,
)
from tests.support.libraries import VITS
from token_adapter import InputError, cli
from token_adapter.blocks.encoder import PassCache
from token_adapter.calibration.fitting import Regression, expand, fit_scorer, in_8_bits
from token_adapter.hosts.discovery import find_backbone
from token_adapter.ops.precision import set_precision
from token_adapter.patch.forwards import token_map
from token_adapter.projects.maskdino.meta_arch import TokenAdapterMaskDINO
from token_adapter.reduction.paper import UNIQUE
from token_adapter.reduction.shrunk import Scorer
from token_adapter.reduction.span import Span

IMAGES = torch.randn(3, 3, 112, 112, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def small_vit():
    sizes = {"embed_dim": 16, "depth": 4, "num_heads": 2, "img_size": 112}
    return shake(timm.create_model("vit_tiny_patch16_224", **sizes))


def affine(name, calibration, x):
    matrix = expand(name, calibration.maps)
    return x @ matrix[:-1] + matrix[-1]


def scored(name, calibration, x):
    kinds, offsets, weights = (calibration.maps[f"{name}.{p}"].float() for p in Scorer._fields)
    return torch.cat([x, (x @ kinds.t() + offsets).relu()], dim=-1) @ weights


def naive_focus(blocks, call, norms, x, calibration, prefix, counts):
    """Run the library's blocks on all of one image's tokens, and overwrite the stopped ones."""
    x, going = x.clone(), torch.ones(len(x), dtype=torch.bool)
    guess = torch.zeros_like(x)  # the normalised input that is predicted for a stopped token
    for index, (block, norm) in enumerate(zip(blocks, norms, strict=True)):
        name = f"{prefix}.{index}"
        guess[going] = F.layer_norm(x, x.shape[1:])[going]
        if index in counts:
            scores = scored(name, calibration, guess).masked_fill(~going, -1e9)
            scores[: len(x) - 49] = 1e9  # the prefix
            going = scores >= scores.sort().values[-counts[index] - (len(x) - 49)]

        def predicted(norm, _, output, going=going, guess=guess):
            ours = guess * norm.weight + norm.bias
            return torch.where(going[:, None], output.reshape(ours.shape), ours).view(output.shape)

        with norm.register_forward_hook(predicted):
            exact = call(block, x)
        x = torch.where(going[:, None], exact, x + affine(f"{name}.change", calibration, guess))
        if index + 1 < len(blocks):
            guess = affine(f"{name}.next", calibration, guess)
    return x


def on_grid(block, x):
    return block(x.view(1, 7, 7, -1)).view(x.shape)


def turning(model):
    turns = model.rope_embeddings(IMAGES[..., :56, :56])
    return lambda block, x: block(x[None], position_embeddings=turns)[0]


LAYOUTS = {  # the model, its pass, its blocks, how to call one, and the stage
    "global": (
        small_vit,
        lambda m: m(IMAGES),
        lambda m: m.blocks,
        lambda _: lambda b, x: b(x[None])[0],
    ),
    "rotary": (
        VITS["DINOv3"][0],
        lambda m: m(IMAGES[..., :56, :56]),
        lambda m: m.model.layer,
        turning,
    ),
    "mixed": (
        lambda: VITS["ViTDet"][0](),
        lambda m: m(IMAGES[..., :56, :56]),
        lambda m: m.encoder.layer,
        lambda _: lambda b, x: b(x.t().reshape(1, -1, 7, 7))[0].view(-1, 49).t(),
    ),
    "staged": (small_swin, lambda m: m(IMAGES), lambda m: m.layers[2].blocks, lambda _: on_grid),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_focus_equals_a_naive_loop(layout):
    build, run, find, caller = LAYOUTS[layout]
    model = shake(build())
    blocks, calibration, seen = find(model)[:3], calibration_of(model, lambda: run(model)), []
    token_adapter.apply(model, "focus", l_m=3, r=0.5, selections=2, calibration=calibration)
    with (
        blocks[0].register_forward_pre_hook(lambda _, args: seen.append(args[0])),
        blocks[2].register_forward_hook(lambda *call: seen.append(call[2])),
    ):
        run(model)
    token_adapter.remove(model)
    if layout == "mixed":
        seen = [tokens.permute(0, 2, 3, 1) for tokens in (seen[0], seen[1][0])]
    norms, prefix = [block.norm1 for block in blocks], calibration.prefix(3)
    for before, after in zip(*(tokens.flatten(1, -2) for tokens in seen), strict=True):
        counts = {0: 24, 1: 12}  # of 49: a quarter in the end, and half of them first
        expected = naive_focus(blocks, caller(model), norms, before, calibration, prefix, counts)
        close(after, expected, 2e-3)


def test_the_encoder_equals_a_naive_loop():
    network = small_network()
    encoder, seen = network.sem_seg_head.pixel_decoder.transformer, []
    first = encoder.encoder.layers[0]
    with first.register_forward_pre_hook(lambda _, args: seen.append(copy.deepcopy(args[:4]))):
        calibration = calibration_of(network, lambda: network(IMAGES))
    x, positions, centres, levels = seen[0]
    finest = scored("encoder.0", calibration, F.layer_norm(x[:, : 28 * 28], (32,)))
    stops = F.pad(finest < finest.quantile(0.5, 1, True), (0, x.shape[1] - 28 * 28))[..., None]
    for index, layer in enumerate(encoder.encoder.layers):
        guess = x + affine(f"encoder.{index}.change", calibration, F.layer_norm(x, (32,)))
        x = torch.where(stops, guess, layer(x.clone(), positions, centres, levels, PassCache()))
    token_adapter.apply(network, "focus", encoder_r=0.5, calibration=calibration)
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients):
            close(network.sem_seg_head.pixel_decoder(network.backbone(IMAGES)).memory, x, 2e-3)


def test_the_regression_is_weighted_least_squares_and_survives_8_bits():
    inputs, targets, weights = torch.randn(200, 6) + 1, torch.randn(200, 6), torch.rand(200, 1)
    fit = Regression()
    for rows in torch.arange(200).split(70):
        fit.add(inputs[rows], (targets + inputs)[rows], weights[rows])
    roots = weights.sqrt()
    expected = torch.linalg.lstsq(
        F.pad(inputs, (0, 1), value=1) * roots, (targets + inputs) * roots
    )
    close(fit.solve(0), expected.solution, 1e-3)
    close(expand("a", in_8_bits("a", fit.solve(0))), expected.solution, 3e-3)
    assert fit.solve(1)[:-1].norm() < 0.6 * fit.solve(0)[:-1].norm()


def test_the_scorer_finds_two_opposite_kinds_which_no_linear_map_can():
    tokens = torch.randn(2, 3000, 24)
    important = tokens[..., 0].abs() > 1.7
    scores = fit_scorer(tokens[0], important[0].float()).score(tokens[1:])[0]
    assert important[1][scores.topk(200).indices].float().mean() > 0.7


def test_attention_paid_follows_the_librarys_weights():
    model, tokens, shares = small_vit(), torch.randn(2, 50, 16), torch.rand(2, 49)
    block, seen = model.blocks[0], []
    block.attn.fused_attn = False
    with block.attn.attn_drop.register_forward_hook(lambda *call: seen.append(call[2])):
        block(tokens)
    expected = torch.einsum("bq,bhqk->bk", shares, seen[0][:, :, 1:, 1:]) / 2
    close(find_backbone(model).host.idle_view(block).attention_paid(tokens, shares), expected)


def test_calibration_finds_what_matters_and_predicts_the_rest():
    def photo():
        marked = torch.rand(1, 1, 7, 7) < 0.2
        return 0.3 * torch.randn(1, 3, 112, 112) + F.interpolate(marked.float(), 112), marked[0, 0]

    model = small_vit()
    calibration = token_adapter.calibrate(
        model, [photo() for _ in range(40)], lambda one: (model(one[0]), one[1])[1]
    )
    images, marked = photo()
    exact = model.forward_features(images)
    token_adapter.apply(model, "focus", l_b=1, l_m=3, r=0.3, calibration=calibration)
    assert (token_map(model, lambda: model(images)).kinds == UNIQUE)[marked].all()
    error = (model.forward_features(images) - exact).norm()
    del token_adapter.remove(model).blocks[1:]
    assert error < 0.6 * (model.forward_features(images) - exact).norm()


@pytest.fixture
def calibrated():
    model = small_swin()
    return model, calibration_of(model, lambda: model(IMAGES))


def test_a_file_gives_the_same_and_a_trimmed_one_refuses_other_spans(calibrated, tmp_path):
    (model, calibration), path = calibrated, tmp_path / "a.safetensors"
    expected = token_adapter.apply(model, "focus", l_b=2, l_m=2, calibration=calibration)(IMAGES)
    calibration.trimmed([Span(l_b=2, l_m=2)]).save(path)
    close(token_adapter.apply(model, "focus", l_b=2, l_m=2, calibration=path)(IMAGES), expected, 0)
    with pytest.raises(InputError, match="does not cover focus, stage 3, L_b 0"):
        token_adapter.apply(model, "focus", l_m=2, calibration=path)
    close(copy.deepcopy(model)(IMAGES), expected, 0)
    with safe_open(path, "pt") as file:
        ((key, facts),) = file.metadata().items()
    save_file(
        load_file(path), tmp_path / "b", {key: json.dumps(json.loads(facts) | {"version": 4})}
    )
    with pytest.raises(InputError, match="has format 4"):
        token_adapter.load_calibration(tmp_path / "b")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="cut short or not a calibration"):
        token_adapter.load_calibration(path)
    with pytest.raises(InputError, match="is not replaced"):
        calibration.save(path)


def test_other_weights_are_refused_but_another_precision_is_not(calibrated):
    model, calibration = calibrated
    with pytest.raises(InputError, match="token-adapter calibrate"):
        token_adapter.apply(model, "focus", l_m=2)
    with pytest.raises(InputError, match="for other weights"):
        token_adapter.apply(small_swin(), "focus", l_m=2, calibration=calibration)
    token_adapter.apply(model, "focus", l_m=2, r=0.1, calibration=calibration)
    set_precision(model, torch.bfloat16)
    assert model(IMAGES)["res5"].isfinite().all()
    model.load_state_dict(small_swin().state_dict())
    with pytest.raises(InputError, match="for other weights"):
        model(IMAGES)


def test_gradients_reach_the_blocks_and_it_compiles(calibrated):
    model, calibration = calibrated
    token_adapter.apply(model, "focus", l_b=1, l_m=2, selections=2, calibration=calibration)
    torch.compiler.reset()
    close(torch.compile(model, fullgraph=True, backend="eager")(IMAGES), model(IMAGES))
    with torch.enable_grad():
        sum(level.square().mean() for level in model.train()(IMAGES).values()).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


def test_the_command_writes_what_evaluation_reads(trained_config, scenes, tmp_path):
    path, adapter = tmp_path / "a.safetensors", "MODEL.TOKEN_ADAPTER"
    focus = [f"{adapter}.METHOD", "focus", f"{adapter}.L_M", "4", f"{adapter}.ENCODER_R", "0.3"]
    with pytest.raises(SystemExit, match="token-adapter calibrate"):
        evaluate(trained_config, tmp_path, *focus)
    arguments = [scenes / "images", "--config", trained_config, "--output", path, *focus]
    cli.main(["calibrate", *map(str, arguments)])
    results = evaluate(trained_config, tmp_path, *focus, "MODEL.CALIBRATION", path)
    assert results["settings"]["reduction"].endswith("encoder r 0.3 by focus")
    assert results["sem_seg"]["pACC"] > 50
    photo = tmp_path / "photo.png"
    photo.write_bytes((scenes / "images/000000.png").read_bytes())
    draw = ["visualize", photo, "--config", trained_config, *focus, "MODEL.CALIBRATION", path]
    with pytest.raises(SystemExit, match="is not replaced"):
        cli.main([*map(str, draw), "--output", str(photo)])
    cli.main([*map(str, draw), "--ratio", "0.5", "--output", str(tmp_path / "tokens.png")])
    assert Image.open(tmp_path / "tokens.png").width > 2000


def test_a_photo_that_fails_is_named_and_the_others_give_the_same_file(
    trained_config, scenes, tmp_path, monkeypatch, capsys
):
    good = [scenes / f"images/00000{index}.png" for index in (0, 1)]
    broken, large = tmp_path / "broken.png", tmp_path / "large.png"
    broken.write_bytes(good[0].read_bytes()[:200])
    Image.new("RGB", (333, 100)).save(large)
    importance = TokenAdapterMaskDINO.importance

    def in_little_memory(model, item):
        result = importance(model, item)  # its activations must not be learnt
        if item["width"] == 333:
            raise MemoryError
        return result

    def calibrate(name, *photos):
        command("calibrate", *photos, "--config", trained_config, "--output", tmp_path / name)

    monkeypatch.setattr(TokenAdapterMaskDINO, "importance", in_little_memory)
    calibrate("good.safetensors", *good)
    with pytest.raises(SystemExit, match="2 files were skipped"):
        calibrate("all.safetensors", good[0], broken, large, good[1])
    assert re.search("broken.png.*not enough memory for .*large.png", capsys.readouterr().err, re.S)
    expected, actual = (load_file(tmp_path / f"{name}.safetensors") for name in ("good", "all"))
    close(actual, expected, 0)
    with pytest.raises(SystemExit, match="no photo to calibrate on"):
        calibrate("none.safetensors", broken)
    assert not (tmp_path / "none.safetensors").exists()


def test_photos_with_nothing_in_them_give_no_file(tiny_config, tmp_path):
    weights = torch.load(tiny_config.with_suffix(".pth"))
    weights["model"]["sem_seg_head.predictor.class_embed.bias"].fill_(-30)
    torch.save(weights, tmp_path / "blind.pth")
    Image.new("RGB", (90, 70)).save(tmp_path / "black.png")
    arguments = [tmp_path, "--config", tiny_config, "--output", tmp_path / "a.safetensors"]
    with pytest.raises(SystemExit, match="finds nothing in these 1 photos"):
        cli.main(["calibrate", *map(str, arguments), "MODEL.WEIGHTS", str(tmp_path / "blind.pth")])
    assert not (tmp_path / "a.safetensors").exists()
