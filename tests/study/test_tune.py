"""`tune`, on tiny models. Times come from a fake clock."""

import json
import re
import shlex
from itertools import product
from pathlib import Path

import onnx
import pytest
import timm
import torch

from tests.support import fake_time, hub_models
from tests.support.helpers import ROOT, command, shake
from token_adapter import InputError, study
from token_adapter.cli import export
from token_adapter.d2 import load_config, load_model
from token_adapter.d2.modeling.meta_arch import MetaArch
from token_adapter.io.photos import PACKAGED_PHOTOS, read_photo
from token_adapter.measure import timer
from token_adapter.metrics.changes import object_changes
from token_adapter.ops import int8
from token_adapter.patch.apply import applied_to, setting_of
from token_adapter.reduction import methods
from token_adapter.reduction.span import Span
from token_adapter.setting import Setting
from token_adapter.study import candidates, search
from token_adapter.study.screening import Screening, SharedBlocks
from token_adapter.study.tune import Goal, find_setting
from token_adapter.study.variants import Variants

modelled_time = fake_time.modelled_time
DEPTH = 12
SCORE = study.mean_of("score", lambda output, _: output)


def vit(depth=DEPTH):
    return shake(timm.models.VisionTransformer(32, 4, embed_dim=8, depth=depth, num_heads=1))


def formula(span, scale=1.0, shrinking_costs=30):
    """Return the time and the loss of a setting. `adaptive` is dearer but gentler."""
    seconds, loss = scale**2, shrinking_costs * (1 - scale)
    if span:
        removed, is_adaptive = 1 - (1 - span.r[0]) ** 2, span.method == "adaptive"
        seconds *= 1 + 0.02 * is_adaptive - 0.9 * removed * span.l_m / DEPTH
        loss += removed**2 * span.l_m**1.5 * (1 - 0.6 * is_adaptive)
    return seconds, loss


@pytest.fixture
def tune(monkeypatch):
    """Tunes a model that follows `formula`. An input is a number and a scale."""
    now, model = [0.0], vit()
    monkeypatch.setattr(timer, "clock", lambda: now[0])
    monkeypatch.setattr(Variants, "model_in", lambda _, setting: setting)  # copies take a while
    monkeypatch.setattr(SharedBlocks, "install", lambda *_: None)

    def run(images=60, shrinking_costs=30, extra_loss=lambda image: 0, **wish):
        def call(choice, source):
            span = next(iter(choice.spans), None)
            seconds, loss = formula(span, source[1], shrinking_costs)
            now[0] += seconds
            run.passes.append((span, *source))
            return 50 + source[0] - loss * (1 + extra_loss(source[0]))

        wish = {"axes": ("tokens", "size"), "methods": ("paper", "adaptive"), **wish}
        inputs, run.passes = [(image, 1.0) for image in range(images)], []
        return study.tune(model, inputs, SCORE, call=call, resize=lambda x, s: (x[0], s), **wish)

    return run


EVERYTHING = [
    formula(Span(method, 3, DEPTH - blocks, blocks, ratio / 20), scale / 20)
    for method, blocks in product(("paper", "adaptive"), range(1, DEPTH + 1))
    for ratio, scale in product(range(1, 17), range(8, 21))
]


def outcome(tuned):
    return formula(next(iter(tuned.choice.spans), None), tuned.choice.scale)


@pytest.mark.parametrize("budget", [1, 4])
def test_a_budget_gets_nearly_the_fastest_setting_that_keeps_it(tune, budget):
    tuned = tune(max_drop=budget)
    seconds, loss = outcome(tuned)
    assert loss <= budget and seconds <= 1.08 * min(s for s, lost in EVERYTHING if lost <= budget)
    assert tuned.confirmed.speed_up.median == pytest.approx(1 / seconds)
    assert tuned.confirmed.scores["score"].change == pytest.approx(-loss)
    assert not tuned.warnings
    assert len(tuned.tried) > len(tuned.frontier) > 0

    # Only the winner meets the images that are kept aside, and few meet many of the others.
    others = [
        (span, image) for span, image, _ in tune.passes if span not in (None, *tuned.choice.spans)
    ]
    confirming = {image for _, image, _ in tune.passes[-2 * tuned.confirmed.images :]}
    assert len(confirming) == tuned.confirmed.images == 24
    assert confirming.isdisjoint(image for _, image in others)
    assert len(others) < 14 * len({span for span, _ in others}) * 1.5


@pytest.mark.parametrize("wish", [{"speedup": 1.6}, {"latency_ms": 625}])
def test_a_speed_gets_nearly_the_best_score_that_reaches_it(tune, wish):
    seconds, loss = outcome(tune(images=20, **wish))
    assert seconds <= 0.625 and loss <= 1.15 * min(lost for s, lost in EVERYTHING if s <= 0.625)


def test_the_answer_may_be_a_smaller_picture_or_nothing_or_out_of_reach(tune):
    smaller = tune(images=10, max_drop=0.03, shrinking_costs=0.1, methods=["paper"])
    assert not smaller.choice.spans and 0.7 <= smaller.choice.scale < 0.8
    assert "4 unseen images are too few" in smaller.warnings[-1]
    assert tune(images=10, max_drop=0, methods=["paper"]).choice == Setting(every_block=True)
    with pytest.raises(InputError, match=r"9x is out of reach here: .* gives 6\.25x, or 160 ms"):
        tune(images=10, speedup=9, axes=["size"])


def test_a_winner_that_fails_on_unseen_images_gives_way(tune):
    first = tune(max_drop=7, axes=["size"])
    seen = {image for _, image, scale in tune.passes if scale not in (1, first.choice.scale)}
    second = tune(max_drop=7, axes=["size"], extra_loss=lambda image: image not in seen)
    assert first.choice.scale <= 0.8 and second.choice.scale == 0.9
    assert "on the unseen images" in second.warnings[0]


def test_a_search_keeps_its_time_limit_and_resumes(tune, tmp_path):
    wish = {"max_drop": 2, "methods": ["adaptive"], "label": lambda source: None}
    whole = tune(**wish)
    passes, start = len(tune.passes), timer.clock()
    tune(**wish, time_limit=100, resume=tmp_path / "search")
    assert timer.clock() - start < 110 and len(tune.passes) < passes / 3

    with (tmp_path / "search").open("a") as file:
        file.write('\n["cut off')
    assert tune(**wish, resume=tmp_path / "search").choice == whole.choice
    assert len(tune.passes) < passes
    assert tune(**wish, resume=tmp_path / "search").choice == whole.choice
    assert len(tune.passes) == 2 * 13  # the winner is timed afresh
    tune(**wish, images=59, resume=tmp_path / "search")
    assert len(tune.passes) > passes / 2
    (tmp_path / "mine").write_text("notes")
    with pytest.raises(InputError, match="not replaced"):
        tune(**wish, resume=tmp_path / "mine")


def test_shared_blocks_run_once_and_change_neither_outputs_nor_times(monkeypatch):
    now, swin = (
        [0.0],
        timm.models.SwinTransformer(32, 2, 3, 5, "avg", 8, (2, 4), (1, 1), window_size=4),
    )
    monkeypatch.setattr(timer, "clock", lambda: now[0])
    install = SharedBlocks.install

    def ticking(forward):
        def run(*args, **kwargs):
            now[0] += 1
            return forward(*args, **kwargs)

        return run

    def install_on_ticking_blocks(shared, module, choice):
        for block in (m for m in module.modules() if type(m).__name__.endswith("Block")):
            block.forward = ticking(block.forward)
        install(shared, module, choice)

    monkeypatch.setattr(SharedBlocks, "install", install_on_ticking_blocks)
    inputs, total = torch.randn(2, 1, 3, 32, 32), study.mean_of("sum", lambda y, _: y.sum())
    for model, blocks, earlier in ((vit(4), 4, 0), (shake(swin), 6, 2)):
        choices = [
            Setting((Span("adaptive", 2, l_b, 4 - l_b, 0.5),), every_block=True)
            for l_b in (2, 3, 1)
        ]
        trial, start = Screening(Variants.of_module(model), inputs, total), now[0]
        trial.measure(choices, [0, 1], "")
        assert now[0] - start == 3 * blocks + 2 * (earlier + 3 + 2 + 1 + 3)
        assert all(trial.seconds(trial.key(choice), [0, 1]) == [blocks] * 2 for choice in choices)
        with monkeypatch.context() as patch:
            patch.setattr(timer, "clock", iter(range(999)).__next__)
            alone = study.compare(model, inputs, choices, [total])[1:]
        assert [trial.measurement_of(one, [0, 1]).scores for one in choices] == [
            r.scores for r in alone
        ]


@pytest.fixture
def small_search(monkeypatch, modelled_time):
    monkeypatch.setattr(candidates, "GRID", [(0, 0.5), (0.5, 0.5), (0.75, 0.5)])
    monkeypatch.setattr(search, "REFINEMENTS", 0)


def test_an_imported_method_is_tuned_and_compared(
    tiny_segmenter, scenes, tmp_path, small_search, monkeypatch
):
    monkeypatch.setitem(methods.METHODS, "mine", None)  # so that it is removed afterwards
    (tmp_path / "my_tuned_method.py").write_text(
        "import token_adapter\nfrom token_adapter.reduction.methods import METHODS\n"
        "token_adapter.register_method('mine', METHODS['lines'])"
    )
    shared = [scenes / "images", "--import", tmp_path / "my_tuned_method.py", "--limit", 2]
    arguments = [
        "tune",
        *shared,
        "--config",
        tiny_segmenter,
        "--methods",
        "mine",
        "--search",
        "tokens",
    ]
    path = tmp_path / "tuned.yaml"
    arguments += ["--scope", "backbone", "--output", path]
    with pytest.raises(
        SystemExit, match=r"5x is out of reach here: the fastest setting gives 2\.50x"
    ):
        command(*arguments, "--speedup", 5)
    assert not path.exists()
    command(*arguments, "--speedup", 1.3)
    (span,) = setting_of(load_model(load_config(path))).spans
    assert (span.method, span.l_b, span.l_m, span.r) == ("mine", 2, 2, (0.5, 0.5))
    command(
        "compare", *shared, "--config", path, "--setting", path, "--no-gflops", "--output", tmp_path
    )
    assert json.loads((tmp_path / "compare.json").read_text())["results"][1]["family"] == "mine"

    path.write_text("# my own\n" + path.read_text())
    with pytest.raises(SystemExit, match="not replaced"):
        command(*arguments, "--speedup", 1.3)


def test_int8_and_focus_travel_in_a_model_folder(scenes, tmp_path, small_search, monkeypatch):
    clock = timer.clock  # which now also knows that int8 is faster
    normalise, saved = MetaArch.normalise, [0.0]

    def quicker(model, image):
        start, result = clock(), normalise(model, image)
        saved[0] += (clock() - start) / 2 * int8.is_enabled(model)
        return result

    monkeypatch.setattr(MetaArch, "normalise", quicker)
    monkeypatch.setattr(timer, "clock", lambda: clock() - saved[0])
    config, folder = hub_models.write_owl(tmp_path), tmp_path / "tuned"
    arguments = ["--config", config, "--max-drop", 100, "--methods", "focus", "--output", folder]
    command("tune", *arguments, "--search", "tokens,precision", "DATASETS.TEST", ["tiny_scenes"])
    model = load_model(load_config(folder))
    assert int8.is_enabled(model) and setting_of(model).spans[0].method == "focus"
    assert len(model([model.prepare(read_photo(scenes / "images/000000.png"))])[0]["instances"])


def test_photos_in_which_nothing_is_found_give_no_file(tiny_config, scenes, tmp_path):
    arguments = ["tune", scenes / "images", "--config", tiny_config, "--max-drop", 1, "--limit", 2]
    with pytest.raises(SystemExit, match="the model finds nothing in them"):
        command(*arguments, "--metric", "box ap", "--threshold", 1, "--output", tmp_path / "t.yaml")
    assert not (tmp_path / "t.yaml").exists()


def test_the_manual_leads_from_a_checkpoint_to_a_proven_setting(
    trained_config, scenes, tmp_path, monkeypatch, capsys, small_search
):
    manual = (ROOT / "docs/tuning.md").read_text()
    lines = re.search(r"```sh\n(.*?)```", manual, re.S)[1].splitlines()
    assert len(lines) == 5
    monkeypatch.chdir(tmp_path)
    Path("official.pth").symlink_to(load_config(trained_config).MODEL.WEIGHTS)
    Path("photos").symlink_to(scenes / "images")
    monkeypatch.setattr(Variants, "other_precisions", lambda _: [])
    only = {"tune": ["--methods", "focus", "--search", "tokens"], "compare": ["--no-gflops"]}
    for line in lines:
        line = line.replace("coco/instance/swin_large", str(trained_config))
        line = line.replace("--max-drop 1", "--max-drop 100")  # five scenes prove nothing finer
        program, *words = shlex.split(line, comments=True)
        if program == "token-adapter":
            command(*words, *only.get(words[0], ()))
        elif program == "python":
            from token_adapter.cli import train_net

            train_net.main(words[1:])
        else:
            assert program == "export"
    assert "Not confirmed: on only 2 images, against the labels" in capsys.readouterr().out
    _, tuned, *_ = json.loads(Path("output/compare/compare.json").read_text())["results"]
    (evaluated,) = (json.loads(path.read_text()) for path in Path().rglob("results.json"))
    assert tuned["family"] == "focus" and tuned["speed_up"] > 2
    assert evaluated["segm"]["AP"] == tuned["segm"]["AP"]
    assert list(Path().rglob("overlays/*"))


def test_a_search_does_not_resume_on_files_that_have_changed(tmp_path):
    model, paths = vit(2), [str(tmp_path / f"{index}.pt") for index in range(5)]
    total, scores = study.mean_of("sum", lambda output, _: output), []
    for value in (1.0, 7.0):
        for path in paths:
            torch.save(torch.tensor(value), path)
        options = {"call": lambda _, path: torch.load(path), "resume": tmp_path / "search"}
        tuned = study.tune(model, paths, total, max_drop=1, axes=[], **options)
        scores.append(tuned.confirmed.scores["sum"].score)
    assert scores == [1, 7]


def test_each_output_is_whole_and_can_be_moved(tiny_segmenter, scenes, tmp_path, small_search):
    arguments = ["tune", scenes / "images", "--config", tiny_segmenter, "--max-drop", 100]
    arguments += ["--methods", "focus", "--search", "tokens", "MODEL.PRECISION", "int8"]
    names = {"model-v1.2": 2, "model-v1.3": 3, "tuned.yaml": 5}
    for name, limit in names.items():
        command(*arguments, "--limit", limit, "--output", tmp_path / "first" / name)
    with pytest.raises(SystemExit, match="is neither"):
        command(*arguments, "--output", tmp_path / "first/tuned.json")
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    photos = [
        applied_to(load_model(load_config(moved / name))).calibration.photos for name in names
    ]
    assert photos == [1, 1, 3]
    assert len(list(moved.glob("*.worst.jpg"))) == len(list(moved.glob("*.search.jsonl"))) == 3


def test_a_search_that_ran_out_of_time_says_what_it_did_not_reach(
    tiny_segmenter, scenes, tmp_path, small_search, capsys
):
    arguments = [
        scenes / "images",
        "--config",
        tiny_segmenter,
        "--max-drop",
        2,
        "--methods",
        "lines",
    ]
    command("tune", *arguments, "--time-limit", 0.001, "--output", tmp_path / "t.yaml")
    printed, report = capsys.readouterr().out, json.loads((tmp_path / "t.json").read_text())
    assert "No verdict" in printed and "best answer" not in printed and "Confirmed" not in printed
    assert "before any setting of fewer tokens" in report["warnings"][0]
    assert not report["is_searched"] and not report["is_confirmed"]


def test_the_verdict_travels_until_the_setting_or_the_weights_change(
    tiny_segmenter, scenes, tmp_path, small_search, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    wish = ["--max-drop", 100, "--methods", "lines", "--time-limit", 0.001, "--output", "t.yaml"]
    command("tune", scenes / "images", "--config", tiny_segmenter, *wish)
    verdict = load_config("t.yaml").MODEL.TUNED.VERDICT
    assert verdict.startswith("No verdict, as time ran out") and "too few" in verdict
    capsys.readouterr()
    command("save-model", "--config", "t.yaml", "--output", "shipped")
    assert verdict in capsys.readouterr().out
    command("export", "--config", "shipped", "--scope", "backbone", "--output", "m.onnx")
    assert verdict in capsys.readouterr().out
    about = {entry.key: json.loads(entry.value) for entry in onnx.load("m.onnx").metadata_props}
    assert about["verdict"] == verdict

    weights = load_model(load_config("shipped")).state_dict()
    torch.save({"model": {name: 2 * tensor for name, tensor in weights.items()}}, "other.pth")
    for change in (["INPUT.SCALE_TEST", 0.33], ["MODEL.WEIGHTS", "other.pth"]):
        command("save-model", "--config", "t.yaml", "--output", "changed", *change)
        assert "verdict is left out" in capsys.readouterr().out
        assert load_config("changed").MODEL.TUNED.VERDICT == ""


def test_export_checks_on_the_test_photos_where_there_are_any(
    tiny_segmenter, tiny_config, scenes, tmp_path, monkeypatch, capsys
):
    checked = []

    def stop(predictor, threshold, photos, path):
        checked.append({photo.parent for photo in photos})
        raise InputError("far enough")

    monkeypatch.setattr(export, "export_ready", stop)
    for config in (tiny_config, tiny_segmenter):  # the second one's ADE20K is absent
        with pytest.raises(SystemExit, match="far enough"):
            command(
                "export", "--config", config, "--scope", "ready", "--output", tmp_path / "m.onnx"
            )
    assert checked == [{scenes / "images"}, {PACKAGED_PHOTOS}]
    assert "Checking on the packaged photos, as " in capsys.readouterr().out


def test_a_burst_counts_against_a_setting_whatever_its_score(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timer, "clock", lambda: now[0])

    def call(_, source):
        """Below a scale of 0.8, every fifth image gets nine more boxes."""
        image, scale = source
        now[0] += scale
        corners = 20.0 * torch.arange(10 if scale < 0.8 and image % 5 == 0 else 1)[:, None]
        return study.Objects(
            corners[:, 0].long(), corners + torch.tensor([0, 0, 9, 9]), corners[:, 0] + 1
        )

    variants = Variants.of_module(vit(1), call, lambda source, scale: (source[0], scale))
    blind, inputs = study.mean_of("score", lambda *_: 50), [(image, 1) for image in range(40)]
    for changes, scale in ((None, 0.4), (object_changes(lambda found: found, 0.5), 0.8)):
        trial = Screening(variants, inputs, blind, changes=changes)
        assert find_setting(trial, Goal(1, axes=["size"]), 3).choice.scale == scale
