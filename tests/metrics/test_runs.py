from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as rle

from token_adapter.metrics import runs
from token_adapter.ops import transfer


def by_pycocotools(masks):
    return [rle.encode(np.asfortranarray(mask, np.uint8)) for mask in masks.numpy()]


def encoded(masks):
    return runs.encode_masks(transfer.pack_bits(masks), masks.shape[2])


@given(st.integers(0, 5), st.integers(1, 40), st.integers(1, 40), st.floats(0, 1), st.booleans())
def test_masks_are_encoded_as_pycocotools_does(count, height, width, share, by_columns):
    masks = torch.rand(count, height, width) < share**4
    masks = masks.mT.contiguous().mT if by_columns else masks
    assert encoded(masks) == by_pycocotools(masks)
    assert encoded(~masks) == by_pycocotools(~masks)


@pytest.mark.parametrize(
    "size", [(4, 4), (16, 32), (32, 32), (128, 128), (1024, 1024), (900, 2500)]
)
def test_runs_as_long_as_a_whole_mask(size):
    masks = torch.zeros(5, *size, dtype=torch.bool)
    masks[1], masks[2, -1, -1], masks[3, 1:, :-1], masks[4, [0, 2], -1] = True, True, True, True
    assert encoded(masks) == by_pycocotools(masks)


def test_maps_are_counted_and_relabelled_as_by_a_loop():
    random = np.random.RandomState(0)
    first, second = random.choice([-1, 0, 2**24 - 1], (9, 7)), random.choice([0, 5], (9, 7))
    *pairs, counts = runs.pair_counts(first, second)
    expected = Counter(zip(first.flat, second.flat, strict=True))
    assert dict(zip(zip(*pairs, strict=True), counts, strict=True)) == expected
    assert dict(zip(*runs.value_counts(first), strict=True)) == Counter(first.flat)
    assert (runs.relabelled(first, {0: 3}, 8) == np.where(first == 0, 3, 8)).all()


def test_a_device_packs_bits_as_numpy_does(monkeypatch):
    masks = torch.rand(4, 9, 21) < torch.tensor([0, 0.1, 0.5, 1])[:, None, None]
    monkeypatch.setattr(transfer, "HOST", "none")
    bits = transfer.pack_bits(masks)
    assert np.array_equal(bits, np.packbits(masks, axis=2))
    assert torch.equal(transfer.unpack_bits(bits, 21), masks)
