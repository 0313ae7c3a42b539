from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from token_adapter.io.digest import digest


@dataclass
class Sample:
    path: object


@pytest.mark.parametrize(
    "wrap", [str, Path, Sample, lambda path: {"file": [str(path)]}, lambda path: path.parent]
)
def test_a_path_stands_for_its_contents(wrap, tmp_path):
    seen = []
    for text in ("a", "a", "b"):
        (tmp_path / "file").write_text(text)
        seen.append(digest(wrap(tmp_path / "file")))
    assert seen[0] == seen[1] != seen[2]


def test_equal_bytes_in_another_shape_differ():
    zeros = np.zeros((2, 3), np.uint8)
    values = zeros, zeros.T, Image.fromarray(zeros), torch.tensor(zeros), [[1], 2], [1, [2]], "1", 1
    assert len({*map(digest, values)}) == len(values)
