"""Runs that are interrupted, changed, repeated or crowded out lose nothing and mislead no one."""

import errno
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

from tests.support.helpers import evaluate
from token_adapter.cli import train_net
from token_adapter.d2 import load_config, load_model
from token_adapter.d2.checkpoint.files import CLASSES_KEY, RECORD_KEY
from token_adapter.d2.data.coco_format import register_coco_format
from token_adapter.d2.data.own_data import scene_files
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.engine.training.feature_cache import _features_key
from token_adapter.d2.engine.training.trainer import Trainer
from token_adapter.d2.modeling.classes import model_classes
from token_adapter.io.digest import file_digest
from token_adapter.io.writing import Outputs
from token_adapter.sample.dataset import CATEGORIES


def train(config, folder, *options, flags=()):
    words = [*flags, "--config-file", config, "OUTPUT_DIR", folder, "TEST.MAX_IMAGES", 1, *options]
    train_net.main(list(map(str, [*words, "SOLVER.IMS_PER_BATCH", 1])))


@pytest.fixture(scope="module")
def finished(tiny_config, tmp_path_factory):
    train(tiny_config, folder := tmp_path_factory.mktemp("run"), "SOLVER.MAX_ITER", 1)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def own_files(scenes, split="TEST"):
    names = {"IMAGES": "images", "INSTANCES": "instances.json", "PANOPTIC": "panoptic.json"}
    return [
        x for key, name in names.items() for x in (f"DATASETS.{split}_FILES.{key}", scenes / name)
    ]


def edit(path, change):
    change(contents := json.loads(path.read_text()))
    path.write_text(json.dumps(contents))


def swap_names(contents):
    first, second = contents["categories"][-2:]
    first["name"], second["name"] = second["name"], first["name"]


def test_any_change_gives_another_digest(tiny_config, scenes, tmp_path):
    own = shutil.copytree(scenes, tmp_path / "scenes")
    model, seen = load_model(load_config(tiny_config)), []

    def fingerprints(*options):
        cfg = load_config(tiny_config, [*own_files(own), "TEST.MAX_IMAGES", 1, *options])
        evaluation = Evaluation(cfg, cfg.DATASETS.TEST[0])
        seen.append((repr(evaluation.keys(model)), _features_key(cfg, evaluation.records, model)))
        return [len(set(kind)) for kind in zip(*seen, strict=True)]

    assert fingerprints() == fingerprints("OUTPUT_DIR", "elsewhere") == [1, 1]
    edit(own / "panoptic.json", swap_names)
    assert fingerprints() == [2, 1]
    edit(own / "instances.json", lambda contents: contents["annotations"].pop(0))
    assert fingerprints() == [3, 1]
    photo = own / "images/000000.png"
    Image.open(photo).rotate(180).save(photo)
    assert fingerprints() == [4, 2]
    model.backbone.norm2.bias.data[-1] -= 1e-3
    assert fingerprints() == [5, 3]
    assert fingerprints("MODEL.SWIN.QK_SCALE", 0.1) == [6, 4]


def test_a_finished_test_set_is_not_run_again(tiny_config, scenes, tmp_path, monkeypatch):
    register_coco_format("second/set", scene_files(scenes), CATEGORIES)
    options = "DATASETS.TEST", "[tiny_scenes, second/set]", "TEST.MAX_IMAGES", 2
    process, calls = Evaluation.entry, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return process(*arguments)

    monkeypatch.setattr(Evaluation, "entry", interrupted)
    with pytest.raises(SystemExit, match="130"):
        evaluate(tiny_config, tmp_path, *options)
    results = evaluate(tiny_config, tmp_path, *options)
    assert len(calls) == 5 and not list(tmp_path.rglob("unfinished*"))
    assert results["sem_seg"] == results["more_datasets"][0]["sem_seg"]
    assert results["seconds_per_image"]["total"] is not None


def test_a_resume_log_keeps_masks_out_of_memory_and_gives_them_back(tiny_config, tmp_path):
    cfg = load_config(tiny_config, ["TEST.MAX_IMAGES", 2])
    model, evaluation = load_model(cfg), Evaluation(cfg, "tiny_scenes", Outputs(tmp_path))
    saved, path = [], tmp_path / "inference/tiny_scenes/coco_instances_results.json"
    for _ in ("fresh", "restored"):
        evaluation.run(model)
        assert "counts" not in repr(vars(evaluation._log))
        saved.append(json.loads(path.read_text()))
    assert saved[0] == saved[1] and {one["image_id"] for one in saved[0]} == {0, 1}
    assert all(one["segmentation"]["counts"] for one in saved[0])


@pytest.mark.parametrize(
    "name",
    ["config.yaml", "results.json", "model_final.pth", "model/notes.txt"]
    + [
        f"inference/tiny_scenes/{name}"
        for name in ("coco_instances_results.json", "panoptic_results.zip")
    ],
)
def test_a_users_file_is_never_replaced(tiny_config, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(SystemExit, match=f"{name}.* move it"):
        train(tiny_config, tmp_path, "SOLVER.MAX_ITER", 1)
    assert (tmp_path / name).read_text() == "mine" and not (tmp_path / "last_checkpoint").exists()


def test_a_second_run_on_one_folder_is_refused(tiny_config, tmp_path):
    with Outputs(tmp_path), pytest.raises(SystemExit, match="another run is writing"):
        train(tiny_config, tmp_path)


def test_expected_results_are_enforced_and_the_trainings_config_stays(tiny_config, run):
    config, pixels = (
        (run / "config.yaml").read_text(),
        json.loads((run / "results.json").read_text()),
    )
    options = (
        "MODEL.WEIGHTS",
        run / "model_final.pth",
        "TEST.MAX_IMAGES",
        1,
        "TEST.EXPECTED_RESULTS",
    )
    evaluate(tiny_config, run, *options, [["sem_seg", "pACC", pixels["sem_seg"]["pACC"], 0.01]])
    with pytest.raises(SystemExit, match="says 101 within 0"):
        evaluate(tiny_config, run, *options, [["sem_seg", "pACC", 101, 0.5]])
    assert (run / "config.yaml").read_text() == config


def test_a_checkpoint_and_the_model_folder_know_their_classes(
    tiny_config, finished, scenes, tmp_path
):
    own = shutil.copytree(scenes, tmp_path / "scenes")
    edit(own / "panoptic.json", swap_names)
    options = ["DATASETS.TRAIN", [], *own_files(own)]
    weights = "MODEL.WEIGHTS", finished / "model_final.pth"
    assert model_classes(load_config(tiny_config, options)).categories != CATEGORIES
    assert model_classes(load_config(tiny_config, [*options, *weights])).categories == CATEGORIES
    assert model_classes(load_config(finished / "model", options)).categories == CATEGORIES
    trained = torch.load(finished / "model_final.pth")["model"]
    torch.testing.assert_close(load_model(finished / "model").state_dict(), trained, rtol=0, atol=0)


def test_a_run_in_the_first_format_resumes_at_a_new_rate(tiny_config, run):
    """That format has no classes in its checkpoints, no model folder and no ledger."""
    contents = torch.load(run / "model_final.pth")
    del contents[CLASSES_KEY], contents[RECORD_KEY]
    assert contents.keys() == {"model", "trainer", "iteration"}
    assert contents["trainer"].keys() == {"iteration", "hooks", "_trainer"}
    torch.save(contents, run / "model_final.pth")
    shutil.rmtree(run / "model")
    (run / ".token-adapter-written").unlink()
    train(run / "config.yaml", run, "SOLVER.MAX_ITER", 2, "SOLVER.BASE_LR", 0, flags=["--resume"])
    resumed = torch.load(run / "model_final.pth")
    assert (
        resumed["iteration"]
        == 1
        == 1 + yaml.safe_load((run / "config.latest.yaml").read_text())["SOLVER"]["BASE_LR"]
    )
    torch.testing.assert_close(resumed["model"], contents["model"], rtol=0, atol=0)


def test_a_run_does_not_resume_on_other_classes(tiny_config, run, scenes, tmp_path):
    own = shutil.copytree(scenes, tmp_path / "scenes")
    edit(own / "panoptic.json", lambda contents: contents["categories"][-1].update(name="lava"))
    with pytest.raises(SystemExit, match="trained on other classes"):
        train(
            tiny_config,
            run,
            *own_files(own, "TRAIN"),
            *own_files(own),
            "SOLVER.MAX_ITER",
            2,
            flags=["--resume"],
        )


def test_a_workers_error_stays_one_line(tiny_config, scenes, tmp_path):
    own = shutil.copytree(scenes, tmp_path / "scenes")
    for photo in own.glob("images/*"):
        photo.write_bytes(photo.read_bytes()[:2000])
    with pytest.raises(SystemExit, match=r"^error: cannot read .*truncated[^\n]*$"):
        train(tiny_config, tmp_path, *own_files(own, "TRAIN"), "DATALOADER.NUM_WORKERS", 1)


def test_a_full_disk_is_named_and_the_last_checkpoint_stays(tiny_config, run, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            if self.tell() > 200_000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    before, opened = (run / "model_final.pth").read_bytes(), Path.open
    trainer = Trainer(load_config(tiny_config, ["OUTPUT_DIR", run]), Outputs(run))
    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match=r"No space .*model_final\.pth"),
    ):
        patch.setattr(Path, "open", lambda path, how: Full() if how == "wb" else opened(path, how))
        trainer.save("model_final")
    assert (run / "model_final.pth").read_bytes() == before


def test_training_from_a_model_folder_does_not_replace_it(finished, tmp_path):
    folder = shutil.copytree(finished / "model", tmp_path / "model")
    before = file_digest(folder / "weights.pth")
    with pytest.raises(SystemExit, match="is an input of this command, so it is not replaced"):
        train(folder, tmp_path, "DATASETS.TRAIN", ["tiny_scenes"], "SOLVER.MAX_ITER", 1)
    assert file_digest(folder / "weights.pth") == before


def test_only_a_folder_from_before_the_ledger_is_taken_over(tiny_config, run):
    results = run / "inference/tiny_scenes/coco_instances_results.json"
    (run / ".token-adapter-written").unlink()
    evaluate(tiny_config, run, "TEST.MAX_IMAGES", 1)
    mine = shutil.copyfile(results, run / "model_0000009.pth")
    with pytest.raises(SystemExit, match=f"{mine.name} is not as this program wrote it"):
        train(tiny_config, run, "SOLVER.MAX_ITER", 2, flags=["--resume"])
