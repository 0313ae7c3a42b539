"""Calibration files of earlier formats."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.support.helpers import calibration_of, close, small_swin
from token_adapter import apply
from token_adapter.io.digest import tensors_digest


@pytest.mark.parametrize("version", [1, 2])
@torch.no_grad()
def test_a_file_with_ranges_for_int8_gives_the_results_of_one_without(version, tmp_path):
    model, images = small_swin(), torch.randn(1, 3, 64, 64)
    new, old = tmp_path / "new.safetensors", tmp_path / "old.safetensors"
    calibration_of(model, lambda: model(images)).save(new)
    with safe_open(new, "pt") as file:
        ((key, facts),) = file.metadata().items()
    tensors = load_file(new) | {"ranges/layers.0.blocks.0.attn.qkv": torch.randn(3, 8)}
    facts = json.loads(facts) | {"version": version, "model": "Swin"}
    del facts["digest"]
    if version == 2:
        facts["digest"] = tensors_digest(tensors)
    save_file(tensors, old, {key: json.dumps(facts)})
    outputs = [
        apply(model, "focus", l_b=2, l_m=2, calibration=path, precision="int8")(images)
        for path in (new, old)
    ]
    close(*outputs, 0)
