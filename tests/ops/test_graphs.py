"""CUDA graphs: on a GPU, or else on a stand-in that likewise repeats operations without Python."""

import copy
import gc
import weakref
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import token_adapter
from tests.support.helpers import (
    METHODS,
    close,
    error,
    reduce,
    reduced,
    shake,
    small_network,
    small_swin,
)
from tests.support.libraries import VITS
from token_adapter.ops import backend
from token_adapter.ops import graphs as compiling
from token_adapter.ops.backend import shape_cache
from token_adapter.ops.precision import set_precision
from token_adapter.patch.apply import applied_to, apply_setting

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        assert name not in {"_local_scalar_dense", "nonzero"}, "a read from the device"
        assert name != "lift_fresh" or not args[0].dim(), "a copy from the host"
        result = func(*args, **kwargs or {})
        if not (func.is_view or func.namespace == "profiler"):
            self.steps.append((func, args, kwargs or {}, result))
        return result

    def pool(self):
        return self.own_pool

    def replay(self):
        for func, args, kwargs, result in self.steps:
            for old, new in zip(*map(tree_leaves, (result, func(*args, **kwargs))), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    @contextmanager
    def capture(tape, pool=None, stream=None, *_):
        tape.own_pool, tape.stream, tape.collects = pool or object(), stream, gc.isenabled()
        with monkeypatch.context() as patch, tape:
            patch.setattr(backend, "is_capturing", lambda: True)
            yield

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if DEVICE == "cpu":
        for name, value in {"CUDAGraph": Tape, "graph": capture, "Stream": object}.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
        monkeypatch.setattr(compiling, "REPLAY_DEVICE", "cpu")
        monkeypatch.setattr(backend, "TUNED_DEVICE", "none")
    with torch.no_grad():
        yield


@pytest.mark.parametrize("method", METHODS)
def test_maskdino_gives_what_a_cpu_gives_eagerly_and_replayed(method):
    network = reduced(small_network(), method, (96, 128), encoder_r=0.5)
    eager, replayed = (copy.deepcopy(network).to(DEVICE) for _ in range(2))
    compiling.use_graphs(replayed, compiled=False, replayed=True)
    inputs = [torch.randn(2, 3, *size).to(DEVICE) for size in [(96, 128), (128, 64)] * 3]
    results = [replayed(images) for images in inputs]  # no later pass may overwrite one
    assert len(replayed.backbone.forward._graphs) == len(replayed.sem_seg_head.forward._graphs) == 2
    for images, result in zip(inputs, results, strict=True):
        close(result, eager(images), 2e-3)
    on_gpu, on_cpu = (
        model.sem_seg_head(model.backbone(x))[1]
        for model, x in ((eager, images), (network, images.cpu()))
    )
    assert error(on_gpu, on_cpu) < 2e-3


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["OWL-ViT", "SAM"])
def test_our_towers_replay_in_both_precisions(name, method):
    from token_adapter.projects.owl.network import Tower as OwlTower
    from token_adapter.projects.sam.network import Tower as SamTower

    model = shake(VITS[name][0]())
    tower = SamTower(model.vision_encoder) if name == "SAM" else OwlTower(model.vision_model)
    first, second = torch.randn(2, 1, 3, 112, 112)
    reduce(tower.eval(), method, lambda: tower(first), l_m=2)
    setting, calibration = applied_to(tower)
    apply_setting(tower, replace(setting, every_block=True), calibration)
    expected = tower(second)
    compiling.replay(tower.to(DEVICE))
    tower(first.to(DEVICE)), tower(first.to(DEVICE))
    assert error(tower(second.to(DEVICE)), expected) < 2e-3 and tower.forward._graphs
    set_precision(getattr(tower.vision, "encoder", tower.vision).layers, torch.float16)
    assert all(error(tower(second.to(DEVICE)), expected) < 0.3 for _ in range(2))


def test_replaying_follows_settings_weights_and_hooks():
    eager, images, seen = small_swin().to(DEVICE), torch.randn(1, 3, 90, 110).to(DEVICE), []
    replayed = copy.deepcopy(eager)
    compiling.replay(replayed)
    for change in (
        lambda model: None,
        lambda model: token_adapter.apply(model, "lines", l_m=4),
        lambda model: model.norm3.weight.data.mul_(2),
        token_adapter.remove,
        lambda model: set_precision(model, torch.float16),
        lambda model: model.norm3.register_forward_hook(lambda *call: seen.append(call)),
    ):
        change(eager), change(replayed)
        for _ in range(2):
            close(replayed(images), eager(images), 1e-3)
    assert len(seen) == 4


def test_a_cuda_graph_keeps_the_tables_that_it_reads():
    @shape_cache
    def table(value):
        return torch.full((64,), value, device=DEVICE)

    read = weakref.ref(table(-1.0))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        unwritten = table(-2.0)
        result = table(-1.0) + unwritten
    assert table(-2.0) is not unwritten
    for value in range(100):
        table(float(value))
    graph.replay()
    assert (result == -3).all() and read() is table(-1.0)


def test_every_size_that_comes_again_gets_a_graph_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(compiling, "MOST_KEPT_BYTES", 1500)
    model, eager = torch.nn.Linear(3, 2).to(DEVICE).eval(), []
    compiling.replay(model)
    plain = model.forward.forward
    model.forward.forward = lambda x: eager.append(x.shape[1]) or plain(x)
    for rows in [99, *(rows for rows in range(1, 41) for _ in range(4))]:
        x = torch.randn(1, rows, 3, device=DEVICE)
        close(model(x), x @ model.weight.t() + model.bias)
        assert sum(graph.kept_bytes for graph in model.forward._graphs.values()) <= 1500
    compiling.drop_graphs()
    assert not model.forward._graphs
    assert eager == [99, *(rows for rows in range(1, 41) for _ in ("first", "captured"))]


@pytest.mark.skipif(DEVICE != "cpu", reason="reads the stand-in's notes")
def test_small_batches_alone_are_captured_on_one_stream_into_one_pool():
    network = small_network()
    compiling.use_graphs(network, compiled=False, replayed=True)
    for size in [(1, 3, 64, 64), (2, 3, 64, 96), (3, 3, 64, 64)] * 2:
        network(torch.randn(size))
    parts = network.backbone, network.sem_seg_head
    graphs = [graph for part in parts for graph in part.forward._graphs.values()]
    assert [len(graph.inputs[0]) for graph in graphs] == [1, 2, 1, 2]
    assert len({(graph.graph.pool(), graph.graph.stream) for graph in graphs}) == 1
    assert gc.isenabled() and not any(graph.graph.collects for graph in graphs)
