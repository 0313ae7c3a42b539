"""Several gloo processes."""

import json
import socket
import subprocess
import sys

import pytest
import torch
from detectron2.utils import comm

from tests.support.helpers import ROOT, evaluate
from token_adapter.d2.engine import launch

SCRIPT = ROOT / "train_net.py"


def arguments(config, scenes, folder, *options):
    words = ["--config-file", config, "OUTPUT_DIR", folder, *options]
    for split in ("TRAIN", "TEST"):
        for key, name in {
            "IMAGES": "images",
            "INSTANCES": "instances.json",
            "PANOPTIC": "panoptic.json",
        }.items():
            words += [f"DATASETS.{split}_FILES.{key}", scenes / name]
    return list(map(str, words))


def commands(launcher):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    if launcher == "torchrun":
        address = ["--master-addr", "127.0.0.1", "--master-port", port]
        return [["-m", "torch.distributed.run", "--nproc-per-node", "2", *address, SCRIPT]]
    if launcher == "--num-gpus":
        return [[SCRIPT, "--num-gpus", "2"]]
    machines = [SCRIPT, "--num-machines", "2", "--dist-url", f"tcp://127.0.0.1:{port}"]
    return [[*machines, "--machine-rank", rank] for rank in "01"]


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


@pytest.mark.parametrize("launcher", ["--num-gpus", "--num-machines", "torchrun"])
def test_two_processes_score_five_images_as_one_does(trained_config, scenes, tmp_path, launcher):
    own = ["--eval-only", *arguments(trained_config, scenes, tmp_path / "two")]
    runs = [
        subprocess.Popen([sys.executable, *c, *own], stdout=subprocess.PIPE)
        for c in commands(launcher)
    ]
    printed = b"".join(run.communicate(timeout=200)[0] for run in runs)
    assert [run.returncode for run in runs] == [0] * len(runs) and printed.count(b"mask AP") == 1
    two, one = (
        json.loads((tmp_path / "two/results.json").read_text()),
        evaluate(trained_config, tmp_path),
    )
    assert one["segm"]["AP"] > 1
    for task in ("bbox", "segm", "panoptic_seg", "sem_seg"):
        assert two[task] == pytest.approx(one[task], abs=0.01)
    found = (
        len(json.loads(path.read_text())) for path in tmp_path.rglob("coco_instances_results.json")
    )
    assert next(found) == next(found) > 0


def test_two_processes_train(tiny_config, scenes, tmp_path):
    own = arguments(tiny_config, scenes, tmp_path, "SOLVER.MAX_ITER", 3, "TEST.MAX_IMAGES", 1)
    subprocess.run([sys.executable, SCRIPT, "--num-gpus", "2", *own], check=True, timeout=200)
    assert torch.load(tmp_path / "model_final.pth")["iteration"] == 2
    assert json.loads((tmp_path / "results.json").read_text())["images"] == 1


def test_every_group_waits_as_long_as_the_first_even_beside_nccl(tmp_path, monkeypatch):
    def work():
        with monkeypatch.context() as patch:
            patch.setattr(torch.distributed, "get_backend", lambda: "nccl")
            for group in (comm._get_global_gloo_group(), comm._LOCAL_PROCESS_GROUP):
                waits.append(group._get_backend(torch.device("cpu")).options._timeout)

    waits = []
    launch._join(0, work, launch.Cluster(url=f"file://{tmp_path}/store"), on_gpus=False)
    assert waits == [launch.TIMEOUT] * 2
