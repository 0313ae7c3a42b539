import fnmatch
import json
import re
from functools import partial
from itertools import chain
from operator import attrgetter

import onnx
import pytest
import torch
import yaml
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import build_backbone

from tests.support.helpers import command, evaluate, spans_from_config
from tests.support.hub_models import write_sam
from token_adapter import InputError
from token_adapter.cli import train_net
from token_adapter.d2 import add_token_adapter_config, load_config
from token_adapter.d2.config.overrides import UNUSED_KEYS, flatten
from token_adapter.d2.config.yaml_files import read_yaml
from token_adapter.d2.engine.training.mapper import build_mapper
from token_adapter.d2.engine.training.records import build_sampler
from token_adapter.d2.engine.training.trainer import Trainer
from token_adapter.d2.modeling.build import build_untrained
from token_adapter.d2.modeling.classes import model_classes
from token_adapter.io.digest import PACKAGE
from token_adapter.reduction.span import Span

ADAPTER = "MODEL.TOKEN_ADAPTER"
PUBLISHED = [
    (1, 1, 1),
    (1, 0, 2),
    (2, 1, 1),
    (2, 0, 2),
    (3, 15, 3),
    (3, 0, 18),
    (4, 1, 1),
    (4, 0, 2),
]


@pytest.mark.parametrize("task", ["instance", "panoptic"])
@pytest.mark.parametrize("stage, l_b, l_m", PUBLISHED)
def test_published_settings(task, stage, l_b, l_m):
    cfg = load_config(f"coco/{task}/swin_large_stage{stage}_lb{l_b}_lm{l_m}")
    assert spans_from_config(cfg) == [Span("paper", stage, l_b, l_m, (0.3, 0.3), (0.9, 1.0))]
    assert task in cfg.MODEL.WEIGHTS


@pytest.mark.parametrize("task", ["instance", "panoptic"])
def test_our_swin_large_is_the_official_model(test_data, task):
    ours = load_config(f"coco/{task}/swin_large")
    official = load_config(test_data / f"reference/maskdino/swinl_{task}.yaml")
    official.MODEL.SEM_SEG_HEAD.NUM_FEATURE_LEVELS = 3  # has no effect
    for key in ("MaskDINO", "SWIN", "SEM_SEG_HEAD", "BACKBONE", "PIXEL_MEAN", "PIXEL_STD"):
        assert ours.MODEL[key] == official.MODEL[key]
    for key in ("INPUT", "DATASETS", "SOLVER"):
        assert ours[key] == official[key]


def test_values_are_read_as_people_write_them(tmp_path):
    path = tmp_path / "config.yaml"
    text = (
        'MODEL:\n  MaskDINO: {INITIALIZE_BOX_TYPE: no}\n  TOKEN_ADAPTER:\n    STAGE: "2"  # étage\n'
        "    METHOD: Adaptive\n    L_M: 1\n    R_W: 0\nSOLVER: {BASE_LR: 1e-4}\n"
    )
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    more = "[{STAGE: 3, L_B: 4, R_W: 0.5}]"
    cfg = load_config(path, [f"{ADAPTER}.R_H", "0", f"{ADAPTER}.MORE_SPANS", more])
    assert spans_from_config(cfg) == [
        Span("adaptive", 2, 0, 1, (0, 0)),
        Span("adaptive", 3, 4, 1, (0, 0.5)),
    ]
    assert cfg.MODEL.MaskDINO.INITIALIZE_BOX_TYPE == "no"
    assert cfg.SOLVER.BASE_LR == 1e-4
    path.write_text(cfg.dump())
    assert yaml.safe_load(load_config(path).dump()) == yaml.safe_load(cfg.dump())


@pytest.mark.parametrize(
    "overrides, cause",
    [
        ([f"{ADAPTER}.LM", "3"], f"did you mean {ADAPTER}.L_M"),
        ([f"{ADAPTER}.L_M", "three"], "L_M must be a whole number"),
        ([f"{ADAPTER}.L_M"], "pairs"),
        ([f"{ADAPTER}.R_H", "1"], "R_H must be at least 0 and below 1"),
        ([f"{ADAPTER}.MORE_SPANS", "[2]"], "a span must look like"),
        (["MODEL.MASKDINO.NHEADS", "3"], "did you mean MODEL.MaskDINO.NHEADS"),
        (["MODEL.SWIN", "3"], "unknown config key MODEL.SWIN"),
        (["MODEL.PIXEL_MEAN", "[124]"], "three numbers"),
        (["MODEL.PIXEL_STD", "[0.229, 0.224, 0.225]"], "from 0 to 255"),
        (["MODEL.PRECISION", "int4"], "fp32 or bf16 or fp16"),
    ],
)
def test_bad_overrides_are_named(overrides, cause):
    with pytest.raises(InputError, match=cause):
        load_config("coco/instance/swin_large", overrides)


def test_whole_numbers_are_means_too(tiny_config):
    means = [
        load_config(tiny_config, ["MODEL.PIXEL_MEAN", f"[124{end},116{end},104{end}]"])
        for end in ("", ".0")
    ]
    assert means[0].dump() == means[1].dump()
    assert build_untrained(means[0]).normalise(torch.full((3, 1, 1), 124))[0].item() == 0


MANY = "{" + ", ".join(f"KEY_{index}: 1" for index in range(40)) + "}"


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.yaml", "DATASETS: {VALID: [x]}", r"key DATASETS.VALID in \S+a.yaml"),
        (
            "a.yaml",
            f"WANDB: {MANY}\nTEST: {{OWN: 1}}",
            "keys WANDB.KEY_0, .* and 37 more in",
        ),
        (
            "a.yaml",
            f"MODEL: {{META_ARCHITECTURE: MaskFormer, MASK_FORMER: {MANY}}}",
            "another model, MaskFormer",
        ),
        ("a.yaml", "MODEL: {META_ARCHITECTURE: MaskDINO, OWN: 1}", "MODEL.OWN in"),
        (
            "config.json",
            '{"model_type": "sam"}',
            r"unknown config key model_type in \S+config.json",
        ),
        ("lazy.py", "model = 1", "is Python"),
        ("model.pth", "", "add it as MODEL.WEIGHTS"),
    ],
    ids=range(7),
)
def test_a_forks_or_another_models_config_is_told_briefly(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message) as refusal:
        load_config(tmp_path / name)
    assert len(str(refusal.value).replace(str(tmp_path), "")) < 250


def test_the_official_size_list_is_read_but_no_code_runs(tmp_path, monkeypatch):
    path, marker = tmp_path / "config.yaml", tmp_path / "ran"
    line = 'INPUT:\n  MIN_SIZE_TRAIN: !!python/object/apply:eval ["{}"]'
    path.write_text(line.format("[int(x * 0.1 * 512) for x in range(5, 8)]"))
    assert load_config(path).INPUT.MIN_SIZE_TRAIN == (256, 307, 358)
    path.write_text(line.format(f"open('{marker}', 'w')"))
    with pytest.raises(InputError, match="cannot run code"):
        load_config(path)
    assert not marker.exists()
    monkeypatch.setenv("TOKEN_ADAPTER_TRUST_FILES", "1")
    path.write_text(line.format("[2 ** 9]"))
    assert load_config(path).INPUT.MIN_SIZE_TRAIN == (512,)


def test_detectron2s_own_merging_reads_our_configs():
    cfg = get_cfg()
    add_token_adapter_config(cfg)
    cfg.merge_from_file(str(PACKAGE / "configs/coco/panoptic/swin_large_stage3_lb15_lm3.yaml"))
    add_token_adapter_config(cfg)
    assert (cfg.MODEL.TOKEN_ADAPTER.L_B, cfg.MODEL.SWIN.EMBED_DIM) == (15, 192)


def doubling(levels):
    lines = [f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]" for i in range(1, levels)]
    return "\n".join(["a0: &a0 [1]", *lines])


@pytest.mark.parametrize(
    "text, cause",
    [
        ("A: " + "[" * 1000 + "]" * 1000, "nested over 32 deep"),
        ("a0: &a0 1\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(50)), "32 deep"),
        ("A: &a {B: *a}", "nested over 32 deep"),
        (doubling(30), "over 100,000 values"),
        ("#" * 2**21, "over 1,048,576 bytes"),
        ("MODEL: {WEIGHTS: a}\nSEED: 1\nMODEL: {DEVICE: cpu}", "line 3 repeats the key MODEL"),
        ("MODEL: {ONE: 1}\nTWO: 2", "unknown config keys MODEL.ONE, TWO in"),
        ("SOLVER: {BASE_LR: null}", "BASE_LR must be a number"),
        ("SOLVER: {STEPS: [ten]}", "STEPS must be a whole number"),
    ],
    ids=lambda value: value[:20],
)
def test_a_config_past_the_limits_is_refused(tmp_path, text, cause):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_config(tmp_path / "config.yaml")


def test_a_diamond_of_bases_loads_unless_it_explodes(tmp_path):
    (tmp_path / "0.yaml").write_text("SEED: 5\nTEST:\n  # MAX_IMAGES: 3")
    for index in range(1, 40):
        (tmp_path / f"{index}.yaml").write_text(f"_BASE_: [{index - 1}.yaml, {index - 1}.yaml]")
    assert load_config(tmp_path / "3.yaml").SEED == 5
    with pytest.raises(InputError, match="over 64 files"):
        load_config(tmp_path / "39.yaml")


def test_keys_of_detectron2s_main_branch_load(tmp_path):
    text = (
        "FLOAT32_PRECISION: ''\nSOLVER: {NUM_DECAYS: 4}\nMODEL: {ROI_BOX_HEAD: {USE_FED_LOSS: no}}"
    )
    (tmp_path / "config.yaml").write_text(text)
    assert load_config(tmp_path / "config.yaml").SOLVER.NUM_DECAYS == 4


def test_every_key_is_read_or_documented(tiny_config, tiny_segmenter, tmp_path, monkeypatch):
    """Notes which keys are looked up while each model is built, and one is trained and scored."""
    cfg, read = load_config(tiny_config), set()
    keys = {key for key, _ in flatten(cfg)}
    sections = {key[: end + 1] for key in keys for end, letter in enumerate(key) if letter == "."}
    names = {frozenset(attrgetter(name[:-1])(cfg)): name for name in sections} | {
        frozenset(cfg): ""
    }

    def noted(node, key):
        read.add(f"{names.get(frozenset(node))}{key}")
        return dict.__getitem__(node, key)

    hub, short = write_sam(tmp_path), ["SOLVER.MAX_ITER", "1", "TEST.MAX_IMAGES", "1"]
    monkeypatch.setattr(CfgNode, "__getitem__", noted, raising=False)
    train_net.main(["--config-file", str(tiny_config), "OUTPUT_DIR", str(tmp_path), *short])
    build_untrained(load_config(tiny_config, ["MODEL.BACKBONE.NAME", "build_resnet_backbone"]))
    build_untrained(load_config(tiny_segmenter, ["TEST.AUG.ENABLED", True]))
    build_untrained(load_config(hub, ["MODEL.CLASSES", ["cat"]])).prepare.load_helpers()
    build_untrained(load_config(hub.with_name("owl.yaml"), ["MODEL.CLASSES", ["cat"]]))
    semantic = ["INPUT.DATASET_MAPPER_NAME", "mask_former_semantic", "INPUT.CROP.ENABLED", True]
    semantic += ["SOLVER.OPTIMIZER", "SGD", "SOLVER.LR_SCHEDULER_NAME", "WarmupPolyLR"]
    semantic += ["DATALOADER.SAMPLER_TRAIN", "RepeatFactorTrainingSampler", "OUTPUT_DIR", tmp_path]
    Trainer(other := load_config(tiny_config, semantic), None)
    build_mapper(other)
    build_sampler(other, [])
    monkeypatch.undo()

    unused = read_yaml(UNUSED_KEYS)["every model of ours"]
    ignored = {key for pattern in unused for key in fnmatch.filter(keys, pattern)}
    # These are read as whole sections, on a GPU, from an ONNX file, or by Detectron2's main branch.
    whole = "MODEL.TOKEN_ADAPTER.", "MODEL.TUNED.", "DATASETS.TRAIN_FILES.", "DATASETS.TEST_FILES."
    elsewhere = {"SOLVER.AMP.ENABLED", "SOLVER.NUM_DECAYS"}
    assert {key for key in keys - read - ignored if not key.startswith(whole)} <= elsewhere
    assert not ignored & read - set(fnmatch.filter(keys, "MODEL.ONNX.*"))


NAMES = ["007", "010", "16:9", "1.10", "no", "true", "null", "2024-01-01", "1e3", "12", "1_0"]


@pytest.mark.parametrize("where", ["file", "command line"])
def test_each_scalar_is_read_as_its_keys_type(tmp_path, where):
    values = {
        "MODEL.CLASSES": f"[{', '.join(NAMES)}]",
        "OUTPUT_DIR": "0105",
        "TEST.MAX_IMAGES": "0100",
        "DATASETS.TEST": "[1.10, 0x1F]",
        "DATASETS.CLASS_MAP": "{007: no, 1.50: 010}",
        "SOLVER.STEPS": "[010, 2e1]",
        "SOLVER.AMP.ENABLED": "true",
        "MODEL.SWIN.QK_SCALE": "0.50",
        f"{ADAPTER}.MORE_SPANS": "[{L_M: 010, R_H: .50}]",
    }
    lines = [f"{key}: {text}" for key, text in values.items() if where == "file"]
    (tmp_path / "a.yaml").write_text("\n".join(["SEED: 1", *lines]))
    cfg = load_config(tmp_path / "a.yaml", [] if lines else [*chain(*values.items())])
    expected = [NAMES, "0105", 100, ("1.10", "0x1F"), [["007", "no"], ["1.50", "010"]]]
    expected += [(10, 20), True, 0.5, [{"L_M": 10, "R_H": 0.5}]]
    (tmp_path / "dumped.yaml").write_text(cfg.dump())
    for read in (cfg, load_config(tmp_path / "dumped.yaml")):
        assert list(attrgetter(*values)(read)) == expected


def test_classes_may_be_a_mapping_and_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.yaml").write_text(
        "MODEL: {CLASSES: {1: dog, 0: cat}, SEM_SEG_HEAD: {NUM_CLASSES: 2}}\nOUTPUT_DIR: ~/runs"
    )
    cfg = load_config(tmp_path / "a.yaml")
    assert [(c["id"], c["name"]) for c in model_classes(cfg).categories] == [(0, "cat"), (1, "dog")]
    assert str(tmp_path / "runs") == cfg.OUTPUT_DIR


@pytest.mark.parametrize(
    "config, key, value",
    [
        ("sample/panoptic", "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.5),
        ("sample/panoptic", "MODEL.RESNETS.DEPTH", 101),
        ("sample/panoptic", "INPUT.MIN_SIZE_TRAIN", [640]),
        ("coco/owl/vit_base", "INPUT.MIN_SIZE_TEST", 512),
        ("ade20k/vit_large", "TEST.DETECTIONS_PER_IMAGE", 1),
    ],
)
def test_an_override_without_effect_is_refused(config, key, value):
    with pytest.raises(InputError, match=f"{key} has no effect"):
        load_config(config, [key, value])
    load_config(config, [key, attrgetter(key)(load_config(config))])


@pytest.mark.parametrize(
    "key, value",
    [("TEST.DETECTIONS_PER_IMAGE", 1), ("INPUT.MAX_SIZE_TEST", 99), ("MODEL.PIXEL_STD", [9] * 3)],
)
def test_an_onnx_files_keys_are_fixed(tmp_path, key, value):
    model = onnx.ModelProto()
    facts = {"format": 2, "tasks": ["instance"], "threshold": 0.5, "setting": "", "detections": 20}
    facts |= {"class_names": ["007"], "class_ids": [1], "class_is_thing": [1]}
    onnx.helper.set_model_props(model, {name: json.dumps(fact) for name, fact in facts.items()})
    onnx.save(model, path := tmp_path / "model.onnx")
    assert model_classes(load_config(path, ["TEST.MAX_IMAGES", 3])).names == ["007"]
    with pytest.raises(InputError, match=f"{key} are fixed"):
        load_config(path, [key, value])


def test_a_reduction_without_blocks_is_refused_alike_by_each_command(tiny_config, tmp_path):
    keys = [f"{ADAPTER}.METHOD", "adaptive", f"{ADAPTER}.R_H", 0.5]
    for run in (
        partial(evaluate, tiny_config, tmp_path),
        partial(command, "save-model", "--config", tiny_config, "--output", tmp_path / "model"),
    ):
        with pytest.raises(SystemExit, match=f"reduces nothing without {ADAPTER}.L_M"):
            run(*keys)
    assert not spans_from_config(
        load_config(tiny_config, [*keys, f"{ADAPTER}.L_M", 0], is_final=True)
    )


def test_a_resnet_on_our_base_is_the_originals(test_data):
    ours = load_config("coco/base", ["MODEL.BACKBONE.NAME", "build_resnet_backbone"])
    official = load_config(test_data / "reference/maskdino/r50_instance.yaml")
    first, second = (build_backbone(cfg).eval() for cfg in (ours, official))
    second.load_state_dict(first.state_dict())
    image = torch.randn(1, 3, 64, 64)
    assert torch.equal(first(image)["res5"], second(image)["res5"])


def test_packaged_configs_pin_their_hub_models():
    files = [*(PACKAGE / "configs").rglob("*.yaml"), *PACKAGE.glob("projects/*/defaults.yaml")]
    text = "\n".join(path.read_text() for path in files)
    names = re.findall(r"(?:WEIGHTS|FINDER): (\w+/\S+)", text)
    assert len(names) >= 7 and all(re.search("@[0-9a-f]{40}$", name) for name in names)
