import copy
import json
import math
import sys
from itertools import islice

import pytest
import safetensors.torch
import torch
import transformers
from detectron2.data import transforms
from detectron2.utils.env import seed_all_rng
from PIL import Image

from tests.support.helpers import QUICK_TRAINING, close, shake, small_network
from token_adapter import cli
from token_adapter.cli import train_net
from token_adapter.d2 import load_config, load_model
from token_adapter.d2.data.datasets import load_records
from token_adapter.d2.data.shapes import encoded
from token_adapter.d2.engine.training.mapper import TrainingMapper, build_mapper
from token_adapter.d2.engine.training.optimizer import build_optimizer
from token_adapter.d2.engine.training.records import build_sampler
from token_adapter.d2.engine.training.trainer import Trainer
from token_adapter.d2.modeling.build import build_untrained, load_starting_weights
from token_adapter.ops.deformable import make_sampler, sample_grids
from token_adapter.ops.levels import stack_levels
from token_adapter.projects.maskdino.boxes import generalised_iou
from token_adapter.projects.maskdino.decoder import Decoder, Prediction
from token_adapter.projects.maskdino.pixel_decoder import PixelDecoder
from token_adapter.projects.maskdino.training.criterion import Batch, Criterion, Recipe
from token_adapter.projects.maskdino.training.denoising import make_noisy_queries
from token_adapter.projects.maskdino.training.losses import PointSampling, Target, mask_losses

LN2, LN3 = math.log(2), math.log(3)


def target(classes, boxes):
    masks = torch.ones(len(classes), 8, 8, dtype=torch.bool)
    has_box = torch.ones(len(classes), dtype=torch.bool)
    return Target(torch.tensor(classes).long(), torch.tensor(boxes).view(-1, 4), masks, has_box)


def test_losses_equal_hand_worked_values():
    # Query 1 fits the target: probability 0.75 for its class, and a box half as wide.
    prediction = Prediction(
        torch.tensor([[[0, 0], [0, LN3]]]),
        torch.tensor([[[0.1, 0.1, 0.1, 0.1], [0.5, 0.5, 0.2, 0.4]]]),
        torch.zeros(1, 2, 3),
    )
    batch = Batch(
        [target([1], [0.5, 0.5, 0.4, 0.4])], torch.ones(1, 2, 2, 3), Recipe(), torch.ones(3)
    )
    pairs = batch.match(prediction)
    assert (pairs[0].queries.tolist(), pairs[0].targets.tolist()) == ([1], [0])
    losses = batch.losses(prediction, pairs)
    focal = 3 * 0.75 * 0.5**2 * LN2 + 0.25 * 0.25**2 * -math.log(0.75)
    expected = {"ce": focal, "bbox": 0.2, "giou": 0.5, "mask": LN2}
    assert {name: float(losses[name]) for name in expected} == pytest.approx(expected, abs=1e-5)


def test_mask_losses_and_giou_equal_hand_worked_values():
    entropy, dice = mask_losses(torch.tensor([[LN3, 0.0]]), torch.tensor([[1.0, 0.0]]))
    assert float(entropy) == pytest.approx((LN2 - math.log(0.75)) / 2)
    assert float(dice) == pytest.approx(1 - (2 * 0.75 + 1) / (1.25 + 1 + 1))
    apart = torch.tensor([0.5, 0.5, 1, 1]), torch.tensor([2.5, 0.5, 1, 1])
    assert float(generalised_iou(*apart)) == pytest.approx(-1 / 3)


def test_points_gather_where_a_mask_is_uncertain():
    ramp = torch.linspace(-8, 8, 16).expand(1, 1, 16, 16)
    x = PointSampling(400).choose(ramp)[0, :, 0]
    assert (x[:300] - 0.5).abs().max() < 0.25 < (x[300:] - 0.5).abs().max()


def test_noisy_queries_stay_near_their_targets_and_hidden_from_the_others():
    targets = [target([1, 2], [[0.3, 0.3, 0.2, 0.2], [0.6, 0.6, 0.1, 0.4]]), target([], [])]
    noisy = make_noisy_queries(targets, torch.nn.Embedding(3, 4), budget=5, noise=0.4)
    assert noisy.pairs[0].targets.tolist() == [0, 1, 0, 1] and not len(noisy.pairs[1].queries)
    truth = targets[0].boxes.repeat(2, 1)
    moved = (noisy.boxes[0] - truth).abs() / truth[:, 2:].repeat(1, 2)
    assert (moved > 0).all() and (moved <= torch.tensor([0.2, 0.2, 0.4, 0.4])).all()
    visible = [[1, 1, 0, 0, 1]] * 2 + [[0, 0, 1, 1, 1]] * 2 + [[0, 0, 0, 0, 1]]
    assert noisy.visibility(1).int().tolist() == visible


def test_jitter_moves_polygons_and_run_lengths_with_the_image(tmp_path):
    picture = Image.new("RGB", (40, 30))
    picture.paste((255, 255, 255), (10, 0, 20, 30))
    picture.save(tmp_path / "bar.png")
    shapes = [[[10, 0, 20, 0, 20, 30, 10, 30]], {"size": [30, 40], "counts": [300, 300, 600]}]
    annotations = [
        {
            "category_id": 0,
            "segmentation": encoded(shape, 30, 40) if "size" in shape else shape,
            "iscrowd": 0,
        }
        for shape in shapes
    ]
    moves = [transforms.Resize((60, 80)), transforms.RandomFlip(1.0)]
    item = TrainingMapper(load_config("sample/panoptic"), moves, 96)(
        {"file_name": tmp_path / "bar.png", "annotations": annotations}
    )
    assert item["instances"].gt_boxes.tensor.tolist() == [[40, 0, 60, 60]] * 2
    assert (item["instances"].gt_masks == (item["image"][0] > 128)).all()


@pytest.mark.parametrize("method", ["paper", "adaptive"])
def test_every_trained_tensor_gets_a_gradient_with_the_adapter_on(tiny_config, method):
    adapter = {"METHOD": method, "L_M": 3, "ENCODER_R": 0.3}
    options = [x for key, value in adapter.items() for x in (f"MODEL.TOKEN_ADAPTER.{key}", value)]
    cfg = load_config(tiny_config, [*options, "MODEL.BACKBONE.FREEZE_AT", 2])
    model, mapper = load_model(cfg).train(), build_mapper(cfg)
    record = load_records("tiny_scenes")[0]
    losses = model([mapper(record), mapper({**record, "segments_info": []})])
    assert {"loss_ce", "loss_dice_dn_1", "loss_giou_interm", "loss_mask_0"} <= losses.keys()
    sum(losses.values()).backward()
    for name, parameter in model.named_parameters():
        frozen = name.startswith(("backbone.patch_embed", "backbone.layers.0", "backbone.norm0"))
        assert parameter.grad is None if frozen else parameter.grad.isfinite().all(), name

    steps = {
        id(p): (g["lr"], g["weight_decay"])
        for g in build_optimizer(cfg, model).param_groups
        for p in g["params"]
    }
    assert steps[id(model.backbone.norm2.weight)] == pytest.approx((1e-5, 0))
    assert steps[id(model.sem_seg_head.predictor.class_embed.weight)] == (1e-4, 0.05)


def tiny_criterion(**recipe):
    return Criterion(5, Recipe(points=PointSampling(16), denoising_queries=4, **recipe))


class Objective(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network, self.criterion = small_network().train(), tiny_criterion()

    def forward(self, objects):
        head, targets = self.network.sem_seg_head, [target([1] * objects, [[0.4] * 4] * objects)]
        encoded = head.pixel_decoder(self.network.backbone(torch.randn(1, 3, 64, 64)))
        return self.criterion(head.predictor, encoded, targets)


def train_under_autocast(rank, store):
    """The second process meets an empty batch, and then a crowded one."""
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(Objective())
    for objects in [(2, 2), (0, 5)][rank]:
        model.zero_grad()
        with torch.autocast("cpu"):
            losses = model(objects)
        sum(losses.values()).backward()
        for name, parameter in model.named_parameters():
            assert parameter.grad is not None and parameter.grad.isfinite().all(), name
        assert model.module.network.sem_seg_head.predictor.enc_output.weight.grad.any()
    torch.distributed.destroy_process_group()


def test_under_autocast_two_processes_give_every_parameter_a_gradient(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(train_under_autocast, (tmp_path / "store",), nprocs=2)


def test_autocast_does_not_reach_the_pixel_decoder_or_the_decoder_layers():
    network, calls = small_network(), []
    head, features = network.sem_seg_head, network.backbone(torch.randn(1, 3, 64, 64))
    layer = head.predictor.decoder.layers[0]
    layer.register_forward_hook(lambda *call: calls.append(call))
    with torch.autocast("cpu"):
        _, mask_features = head(features)
    ((_, arguments, output),) = calls
    close(mask_features, head.pixel_decoder(features).mask_features, 0)
    close(output, layer(*arguments), 0)


def test_backward_samples_again_instead_of_keeping_the_samples():
    tokens, projection = torch.randn(1, 12, 64, requires_grad=True), torch.nn.Linear(64, 64)
    levels, points = stack_levels([(2, 4), (2, 2)]), torch.rand(3, 1, 50, 2, 8, requires_grad=True)
    sample, kept = make_sampler(tokens, projection, levels, 2, 4, 50), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        sampled = sample(*points)
    assert sum(map(torch.numel, kept)) <= tokens.numel() + points.numel()
    plain = sample_grids(projection(tokens).unflatten(2, (2, -1)), levels, *points)
    close(*(torch.autograd.grad(x.square().sum(), [tokens, points]) for x in (sampled, plain)))


def test_empty_and_crowded_batches_get_no_noisy_queries_but_the_same_loss_names():
    objective = Objective()
    empty, full, crowded = map(objective, (0, 4, 5))
    assert empty.keys() == full.keys() == crowded.keys()
    assert empty["loss_ce_dn"] == crowded["loss_ce_dn"] == 0 < full["loss_ce_dn"]


def test_stuff_is_matched_by_its_box_although_the_box_is_not_trained():
    boxes = torch.tensor([[[0.1, 0.1, 0.1, 0.1], [0.5, 0.5, 0.2, 0.4]]])
    prediction = Prediction(torch.zeros(1, 2, 2), boxes, torch.zeros(1, 2, 3))
    stuff = target([1], [0.5, 0.5, 0.4, 0.4])._replace(has_box=torch.tensor([False]))
    batch = Batch([stuff], torch.ones(1, 2, 2, 3), Recipe(), torch.ones(3))
    pairs = batch.match(prediction)
    assert pairs[0].queries.tolist() == [1] and batch.losses(prediction, pairs)["bbox"] == 0


def test_the_head_starts_as_the_originals_does():
    encoder, decoder = PixelDecoder({"res2": 64}, ["res2"], depth=0), Decoder(depth=1)
    bounds = {
        encoder.input_proj[0][0]: (6 / (64 + 256)) ** 0.5,
        encoder.adapter_1: (3 / 64) ** 0.5,
        encoder.layer_1: (3 / (9 * 256)) ** 0.5,
        encoder.mask_features: (3 / 256) ** 0.5,
        decoder.decoder.ref_point_head.layers[0]: (6 / (512 + 256)) ** 0.5,
    }
    for layer, bound in bounds.items():
        assert layer.weight.abs().max().item() == pytest.approx(bound, rel=0.01)
    assert not (encoder.input_proj[0][0].bias.any() or encoder.mask_features.bias.any())


@torch.no_grad()
def test_the_config_sets_swins_scale_and_drop_path(tiny_config):
    options = ["MODEL.SWIN.QK_SCALE", 0.75, "MODEL.SWIN.DROP_PATH_RATE", 0.5]
    backbone = shake(build_untrained(load_config(tiny_config, options)).backbone)
    block, grid = backbone.layers[3].blocks[1], torch.randn(1, 4, 4, 128)
    usual = copy.deepcopy(block)  # the usual scale, with the difference moved into the queries
    usual.scale = None
    for tensor in (usual.attn.qkv.weight, usual.attn.qkv.bias):
        tensor[:128] *= 0.75 * 32**0.5
    close(block(grid), usual(grid), 1e-3)
    skipped = (block.train()(grid.expand(200, -1, -1, -1)) == grid).flatten(1).all(dim=1)
    assert 30 < skipped.sum() < 70  # each of two branches is dropped half of the time


def train(config, folder, *options, resume=False):
    arguments = ["--config-file", config, "OUTPUT_DIR", folder, *options]
    train_net.main(["--resume"] * resume + list(map(str, arguments)))
    return [json.loads(line) for line in (folder / "metrics.json").read_text().splitlines()]


def test_a_tiny_model_learns_and_a_stopped_run_resumes(tiny_config, tmp_path, monkeypatch):
    options = [*QUICK_TRAINING, "SOLVER.CHECKPOINT_PERIOD", 20, "TEST.EVAL_PERIOD", 20]
    steps, run_step = [], Trainer.run_step

    def stop_once(trainer):
        steps.append(trainer.iter)
        if len(steps) == 25:
            raise KeyboardInterrupt
        run_step(trainer)

    monkeypatch.setattr(Trainer, "run_step", stop_once)
    with pytest.raises(SystemExit, match="130"):
        train(tiny_config, tmp_path, *options)
    with pytest.raises(SystemExit, match="--resume"):
        train(tiny_config, tmp_path, *options)
    options[options.index("TEST.EVAL_PERIOD") + 1] = 0
    history = train(tiny_config, tmp_path, *options, resume=True)

    assert steps == [*range(25), *range(20, 300)]
    final = torch.load(tmp_path / "model_final.pth")
    assert final["trainer"]["_trainer"]["optimizer"]["state"][0]["step"] == 300
    assert final["model"].keys() == torch.load(tiny_config.with_suffix(".pth"))["model"].keys()
    rates = {entry["iteration"]: entry["lr"] for entry in history if "lr" in entry}
    assert (rates[259], rates[279]) == pytest.approx((4e-3, 4e-4))  # the schedule steps at 260
    assert history[-1]["total_loss"] < 0.6 * history[0]["total_loss"]
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["segm"]["AP"] > history[0]["tiny_scenes/mask AP"] + 2

    cli.main(["save-head", str(tmp_path / "model_final.pth"), str(tmp_path / "head.safetensors")])
    head = safetensors.torch.load_file(tmp_path / "head.safetensors")
    assert head and all(key.startswith(("sem_seg_head.", "criterion.")) for key in head)


def test_training_starts_from_other_classes_and_says_so(tiny_config, caplog):
    cfg = load_config(
        tiny_config, ["MODEL.SEM_SEG_HEAD.NUM_CLASSES", 3, "MODEL.MaskDINO.TEST.PANOPTIC_ON", False]
    )
    model = build_untrained(cfg)
    load_starting_weights(model, cfg)
    assert "re-initialised sem_seg_head.predictor.class_embed.weight" in caplog.text
    stored = torch.load(cfg.MODEL.WEIGHTS)["model"]
    close(model.backbone.norm1.bias, stored["backbone.norm1.bias"], 0)


@torch.no_grad()
def test_a_swin_saved_by_transformers_gives_the_same_features(tiny_config, tmp_path):
    config = transformers.SwinConfig(
        embed_dim=16, depths=[2, 2, 4, 2], num_heads=[1, 2, 2, 4], window_size=4
    )
    reference = shake(transformers.SwinForImageClassification(config))
    reference.save_pretrained(tmp_path)
    cfg = load_config(tiny_config, ["MODEL.WEIGHTS", "", "MODEL.BACKBONE.WEIGHTS", tmp_path])
    model, images = build_untrained(cfg), torch.randn(1, 3, 160, 192)
    load_starting_weights(model, cfg)
    ours = model.backbone(images)["res5"].flatten(2).transpose(1, 2)
    close(ours, reference.swin(images).last_hidden_state, 1e-3)


@pytest.mark.parametrize("clip_type", ["full_model", "value", "norm"])
@pytest.mark.parametrize("limit, step", [(0, 1), (-1, 1), (0.5, 0.5)])
def test_a_clip_value_of_0_or_less_turns_clipping_off(clip_type, limit, step):
    clip = ["SOLVER.CLIP_GRADIENTS.CLIP_TYPE", clip_type, "SOLVER.CLIP_GRADIENTS.CLIP_VALUE", limit]
    cfg = load_config("coco/base", [*clip, "SOLVER.OPTIMIZER", "SGD", "SOLVER.BASE_LR", 1])
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data.zero_()
    layer.weight.grad = torch.ones(1, 1)
    build_optimizer(cfg, layer).step()
    assert layer.weight.item() == pytest.approx(-step, abs=1e-5)


def test_the_semantic_recipe_has_a_softmax_with_a_light_class_for_no_object():
    logits = torch.tensor([[[0, 0, LN2], [0, LN3, 0]]])  # no object has 1/2, and class 1 has 3/5
    prediction = Prediction(logits, torch.full((1, 2, 4), 0.5), torch.zeros(1, 2, 3))
    targets, weights = [target([1], [0.5] * 4)], torch.tensor([1, 1, 0.1])
    batch = Batch(targets, torch.ones(1, 2, 2, 3), Recipe(), weights)
    loss = batch.losses(prediction, batch.match(prediction))["ce"]
    assert float(loss) == pytest.approx((0.1 * LN2 - math.log(0.6)) / 1.1)


def test_detrs_mapper_sometimes_crops_and_rare_classes_are_repeated(tiny_config):
    options = ["INPUT.DATASET_MAPPER_NAME", "coco_instance_detr", "INPUT.MIN_SIZE_TRAIN", [40]]
    options += [
        "INPUT.CROP.ENABLED",
        True,
        "INPUT.CROP.TYPE",
        "absolute",
        "INPUT.CROP.SIZE",
        [99, 198],
    ]
    options += ["DATALOADER.SAMPLER_TRAIN", "RepeatFactorTrainingSampler"]
    cfg = load_config(tiny_config, [*options, "DATALOADER.REPEAT_THRESHOLD", 0.9])
    record, mapper = load_records("tiny_scenes")[0], build_mapper(cfg)
    seed_all_rng(0)
    sizes = {mapper(record)["instances"].image_size for _ in range(8)}
    assert len(sizes) == 2 and (40, 80) in sizes
    records = [{"annotations": [{"category_id": index == 0}]} for index in range(10)]
    assert list(islice(build_sampler(cfg, records), 12)).count(0) == 3  # the root of 0.9 / 0.1


def test_the_values_that_mean_off_in_the_original(tiny_config):
    options = ["MODEL.BACKBONE.FREEZE_AT", -1, "MODEL.MaskDINO.SIZE_DIVISIBILITY", -1]
    model = build_untrained(load_config(tiny_config, options))
    assert model.size_divisibility == 32 and all(p.requires_grad for p in model.parameters())
