"""No command replaces an input, or a file that it did not write."""

import resource
import subprocess
import sys

import pytest

from tests.support.helpers import command
from token_adapter.errors import InputError
from token_adapter.io import writing
from token_adapter.io.writing import Outputs


def test_a_file_edited_since_we_wrote_it_is_the_users(tmp_path):
    for text in ("one", "two"):
        with Outputs(tmp_path) as outputs:
            outputs.write_text("a" * 250 + ".txt", text)
    (path,) = tmp_path.glob("*.txt")
    path.write_text("corrected")
    with Outputs(tmp_path) as outputs, pytest.raises(InputError, match="not replaced"):
        outputs.write_text(path.name, "three")


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_write_keeps_the_earlier_file(tmp_path, fault):
    Outputs(tmp_path).write_text("results.json", "earlier")
    with pytest.raises(type(fault)), Outputs(tmp_path).writing("results.json") as scratch:
        scratch.write_text("half of the n")
        raise fault
    assert [file.read_text() for file in tmp_path.glob("*.json")] == ["earlier"]


@pytest.fixture
def commands(tiny_config, scenes):
    """Each command that writes one file, up to that file's name, and a name that it accepts."""
    config, photo = ["--config", tiny_config], scenes / "images/000000.png"
    return {
        "benchmark": (["benchmark", *config, "--json"], "labels.json"),
        "calibrate": (["calibrate", photo, *config, "--output"], "a.safetensors"),
        "export": (["export", *config, "--output"], "a.onnx"),
        "save-head": (["save-head", tiny_config.with_suffix(".pth")], "a.safetensors"),
        "tune": (["tune", *config, "--max-drop", 1, "--output"], "a.yaml"),
        "visualize": (["visualize", photo, *config, "--output"], "a.png"),
    }


@pytest.mark.parametrize(
    "name", ["benchmark", "calibrate", "export", "save-head", "tune", "visualize"]
)
def test_a_command_refuses_a_users_file(commands, name, tmp_path):
    words, file = commands[name]
    (tmp_path / file).write_text("mine")
    with pytest.raises(SystemExit, match=f"{file} is not as this program wrote it"):
        command(*words, tmp_path / file)
    assert (tmp_path / file).read_text() == "mine"


@pytest.mark.parametrize(
    "words, file", [(["demo"], "results.json"), (["reproduce"], "reproduce.md")]
)
def test_a_command_refuses_a_users_file_in_its_folder(words, file, tmp_path):
    (tmp_path / file).write_text("mine")
    with pytest.raises(SystemExit, match=f"{file} is not as this program wrote it"):
        command(*words, "--output", tmp_path)


def test_saving_at_a_file_size_limit_is_one_line(tiny_config, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for words in (
        ["save-head", tiny_config.with_suffix(".pth"), tmp_path / "head.safetensors"],
        ["save-model", "--config", tiny_config, "--output", tmp_path / "model"],
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        try:
            with pytest.raises(SystemExit, match=rf"^error: .*too large: '{words[-1]}'$"):
                command(*words)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_an_input_is_not_replaced_even_if_we_wrote_it(tiny_config, scenes, tmp_path):
    head, folder = tmp_path / "head.safetensors", tmp_path / "model"
    command("save-head", tiny_config.with_suffix(".pth"), head)
    command("save-model", "--config", tiny_config, "--output", folder)
    command("predict", scenes / "images/000000.png", "--config", folder, "--output", tmp_path)
    (tmp_path / "link.safetensors").symlink_to(head)
    for words in (
        ["save-head", head, head],
        ["save-head", tmp_path / "link.safetensors", head],
        ["save-model", "--config", folder, "--output", folder],
        ["predict", tmp_path / "overlays/000000.jpg", "--config", folder, "--output", tmp_path],
    ):
        with pytest.raises(SystemExit, match="is an input of this command"):
            command(*words)


def test_the_next_run_removes_what_a_killed_one_left_and_spares_a_live_ones(tmp_path):
    script = """
import sys, pathlib
from token_adapter.io.writing import replacing
output = pathlib.Path(sys.argv[1])
with replacing(output / "model") as folder, replacing(output / "a.onnx") as file:
    folder.mkdir(), file.touch(), print(flush=True), input()
"""
    words, pipe = [sys.executable, "-c", script, tmp_path], subprocess.PIPE
    with subprocess.Popen(words, stdin=pipe, stdout=pipe) as writer:
        writer.stdout.readline()
        Outputs(tmp_path).write_text("first.txt", "")
        assert len([path for path in tmp_path.glob(".partial-*") if path.suffix != ".lock"]) == 2
        writer.terminate()
        writer.wait()
    writing._remove_abandoned.cache_clear()  # as a new process starts
    Outputs(tmp_path).write_text("second.txt", "")
    assert not list(tmp_path.glob(".partial-*"))
