import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("TOKEN_ADAPTER_TEST_DATA")
    if not folder:
        pytest.skip("set TOKEN_ADAPTER_TEST_DATA to the folder of reference outputs and photos")
    return Path(folder)
