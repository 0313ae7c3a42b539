import json
import runpy
import shutil

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from torch.nn import functional as F

from tests.support.helpers import close, evaluate, score_outputs, spans_from_config
from token_adapter import InputError
from token_adapter.d2 import load_config, load_model
from token_adapter.d2.checkpoint.weights import load_weights
from token_adapter.d2.data.semantic_data import register_semantic_datasets
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.modeling.build import build_untrained

ADAPTER = "MODEL.TOKEN_ADAPTER"


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield
    register_semantic_datasets()


def reference(test_data, name, *options):
    stem = test_data / "reference/segmenter" / name
    make_weights = runpy.run_path(str(test_data / "reference/make_checkpoint.py"))[
        "make_state_dict"
    ]
    model = build_untrained(load_config(f"{stem}.variant.yml", ["MODEL.DEVICE", "cpu", *options]))
    load_weights(model, make_weights(json.loads(stem.with_suffix(".keys.json").read_text())), name)
    return model, {key: torch.from_numpy(value) for key, value in np.load(f"{stem}.npz").items()}


@pytest.mark.parametrize("name", ["seg_tiny_mask", "seg_base_deit_linear", "seg_large_mask_640"])
def test_matches_the_original(test_data, name):
    model, expected = reference(test_data, name)
    mean, deviation = (
        torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
        if "deit" in name
        else (0.5, 0.5)
    )
    images = ((expected["image"] / 255 - mean) / deviation).permute(2, 0, 1)[None]
    close(model.normalise(expected["image"].permute(2, 0, 1))[None], images, 1e-3)
    assert (model.backbone(images)[0, :, ::8] - expected["tokens"]).abs().max() < 5e-5
    assert (model.logits(images)[0, :, ::8, ::8] - expected["logits"]).abs().max() < 5e-5


@pytest.mark.parametrize(
    "run, window, stride", [("eval", 512, 480), ("upscale", 512, 512), ("grid", 128, 96)]
)
def test_sliding_windows_match_the_original(test_data, run, window, stride):
    options = ["MODEL.SEGMENTER.WINDOW_SIZE", window, "MODEL.SEGMENTER.WINDOW_STRIDE", stride]
    options += [
        "MODEL.SEGMENTER.WINDOW_BATCH",
        3,
        "INPUT.MIN_SIZE_TEST",
        512 if run == "eval" else 0,
    ]
    model, expected = reference(test_data, "seg_tiny_mask", *options)
    item = model.prepare(expected["slide_image"].numpy())
    if run == "eval":
        assert torch.equal(item["image"].permute(1, 2, 0)[::8, ::8], expected["eval_resized"])
    confidence, labels = model([item])[0]["sem_seg"].max(dim=0)
    assert (confidence[::4, ::4] - expected[f"{run}_confidence"]).abs().max() < 1e-5
    assert (labels == expected[f"{run}_labels"]).float().mean() >= 0.999


def test_our_ade20k_config_is_the_official_variant(test_data):
    ours = load_config("ade20k/vit_large")
    official = load_config(test_data / "reference/segmenter/seg_large_mask_640.variant.yml")
    official.MODEL.WEIGHTS = ours.MODEL.WEIGHTS
    assert ours == official


def test_each_published_setting_has_its_config():
    from token_adapter.cli.reproduce import SUITES

    for name in ("ade20k", "pascal_context", "cityscapes"):
        for l_b, l_m, *_ in SUITES[name]["settings"][1:]:
            (span,) = spans_from_config(load_config(f"{name}/vit_large_lb{l_b}_lm{l_m}"))
            assert (span.l_b, span.l_m, *span.r, *span.rp) == (
                l_b,
                l_m,
                *SUITES[name]["ratios"].values(),
            )


def test_a_variant_that_disagrees_with_its_checkpoint_names_the_difference(
    tiny_segmenter, tmp_path
):
    shutil.copy(tiny_segmenter.with_name("checkpoint.pth"), tmp_path)
    for changes, cause in (
        ({"n_layers": 3}, r"not in the model \(encoder.blocks.3"),
        ({"n_cls": 19}, r"cls_emb is \[1, 150, 64\] where the config needs \[1, 19, 64\]"),
        ({"distilled": True}, r"missing \(encoder.dist_token"),
    ):
        variant = yaml.safe_load(tiny_segmenter.read_text().replace("!!python/tuple", ""))
        variant["net_kwargs"] |= changes
        (tmp_path / "variant.yml").write_text(yaml.dump(variant))
        with pytest.raises(InputError, match=cause):
            load_model(load_config(tmp_path / "variant.yml"))


@pytest.mark.parametrize("keep_reduced", [False, True])
@pytest.mark.parametrize("method", ["paper", "lines", "adaptive"])
def test_ratio_zero_is_the_unreduced_model(tiny_segmenter, method, keep_reduced):
    images = torch.randn(2, 3, 50, 75)
    expected = load_model(load_config(tiny_segmenter)).logits(images)
    options = [f"{ADAPTER}.METHOD", method, f"{ADAPTER}.L_B", 1, f"{ADAPTER}.L_M", 3]
    options += ["MODEL.SEGMENTER.KEEP_REDUCED", keep_reduced]
    none_removed = [*options, f"{ADAPTER}.R_H", 0, f"{ADAPTER}.R_W", 0]
    close(load_model(load_config(tiny_segmenter, none_removed)).logits(images), expected, 1e-3)

    model, decoded = load_model(load_config(tiny_segmenter, options)), []
    model.decoder.register_forward_pre_hook(lambda _, args: decoded.append(args[0].shape[1]))
    assert model.logits(images).shape == expected.shape
    assert (decoded[0] < 7 * 10) == keep_reduced


def test_multi_scale_averages_the_probabilities_of_every_view(tiny_segmenter):
    photo = np.random.RandomState(0).randint(256, size=(40, 61, 3), dtype=np.uint8)
    single = load_model(load_config(tiny_segmenter))
    views = []
    for scale in (0.5, 1.5):
        image = single.prepare.resized(photo, scale)
        plain, mirrored = single(
            [{"image": x, "height": 40, "width": 61} for x in (image, image.flip(2))]
        )
        views += [plain["sem_seg"], mirrored["sem_seg"].flip(2)]
    options = ["TEST.AUG.ENABLED", True, "MODEL.SEGMENTER.SCALES", [0.5, 1.5]]
    model = load_model(load_config(tiny_segmenter, options))
    close(model([model.prepare(photo)])[0]["sem_seg"], torch.stack(views).mean(dim=0))


LAYOUTS = {  # image, label file, the classes of its three stored values
    "ade20k": (
        "ADEChallengeData2016/images/validation/a.jpg",
        "ADEChallengeData2016/annotations/validation/a.png",
        {0: None, 1: 0, 150: 149},
    ),
    "pascal_context": (
        "VOCdevkit/VOC2010/JPEGImages/a.jpg",
        "VOCdevkit/VOC2010/SegmentationClassContext/a.png",
        {0: 0, 1: 1, 59: 59},
    ),
    "cityscapes": (
        "cityscapes/leftImg8bit/val/ulm/a_leftImg8bit.png",
        "cityscapes/gtFine/val/ulm/a_gtFine_labelTrainIds.png",
        {255: None, 0: 0, 18: 18},
    ),
    "cityscapes, raw": (
        "cityscapes/leftImg8bit/val/ulm/a_leftImg8bit.png",
        "cityscapes/gtFine/val/ulm/a_gtFine_labelIds.png",
        {3: None, 7: 0, 33: 18},
    ),
}


def score_layout(root, layout, stored):
    image, label, classes = LAYOUTS[layout]
    for path in (
        root / image,
        root / label,
        split := root / "VOCdevkit/VOC2010/ImageSets/SegmentationContext/val.txt",
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
    split.write_text("a\r\n")
    Image.new("RGB", (3, 1)).save(root / image)
    Image.fromarray(np.array([stored], dtype=np.uint8)).save(root / label)
    register_semantic_datasets(root)
    name = f"token_adapter_{layout.split(',')[0]}_val"
    cfg = load_config(f"{layout.split(',')[0]}/vit_large")
    predicted = torch.tensor([[5 if value is None else value for value in classes.values()]])
    outputs = [{"sem_seg": F.one_hot(predicted).permute(2, 0, 1)}]
    return score_outputs(Evaluation(cfg, name), outputs)["sem_seg"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ground_truth_scores_100_and_bad_labels_name_their_file(tmp_path, layout):
    stored, file = list(LAYOUTS[layout][2]), LAYOUTS[layout][1]
    assert score_layout(tmp_path, layout, stored)["mIoU"] == 100
    assert score_layout(tmp_path, layout, stored[::-1])["mIoU"] < 60
    with pytest.raises(InputError, match=f"{file} has the label 200"):
        score_layout(tmp_path, layout, [*stored[:2], 200])
    with pytest.raises(InputError, match=rf"{file} is \(1, 2\), but its image is \(1, 3\)"):
        score_layout(tmp_path, layout, stored[:2])


def test_train_net_evaluates_real_ade20k_images(test_data, tiny_segmenter, tmp_path):
    register_semantic_datasets(test_data / "data")
    results = evaluate(tiny_segmenter, tmp_path, f"{ADAPTER}.L_M", 2, "TEST.MAX_IMAGES", 2)
    assert results["images"] == 2 and results["sem_seg"]["IoU-sky"] is not None
