"""A clock that follows a formula, so that no test depends on a machine's speed."""

import pytest

from token_adapter.d2.modeling.meta_arch import MetaArch
from token_adapter.measure import timer
from token_adapter.patch.apply import setting_of


def share_of_time(model):
    """A block whose tokens were all removed would save a fifth of a pass."""
    return 1 - sum(s.l_m * (1 - (1 - s.r[0]) * (1 - s.r[1])) for s in setting_of(model).spans) / 5


@pytest.fixture
def modelled_time(monkeypatch):
    """Time also grows with the input's area."""
    now, normalise = [0.0], MetaArch.normalise

    def slow(model, image):
        now[0] += image[0].numel() / 1e4 * share_of_time(model)
        return normalise(model, image)

    monkeypatch.setattr(MetaArch, "normalise", slow)
    monkeypatch.setattr(timer, "clock", lambda: now[0])
