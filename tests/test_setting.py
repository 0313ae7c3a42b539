import json
from unittest import mock

import numpy as np
import pytest

import token_adapter
from tests.support.helpers import close
from token_adapter.d2 import load_config
from token_adapter.d2.modeling import hook
from token_adapter.d2.modeling.build import load_model
from token_adapter.d2.modeling.hook import with_setting
from token_adapter.io.digest import PACKAGE
from token_adapter.patch.apply import apply_setting, setting_of
from token_adapter.reduction.span import Span
from token_adapter.setting import Setting

FOCUS, LINES = Span("focus", l_m=2), Span("lines", 2, 1, 1, (0.1, 0.2), restore="plain")


@pytest.mark.parametrize(
    "setting",
    [
        Setting(),
        Setting((FOCUS, LINES), 0.5, "int8", 0.75),
        Setting((), 0.5, encoder_method="focus"),
        Setting((FOCUS,), 0.5, encoder_method="adaptive"),
        Setting((LINES,), 0.5, encoder_method="focus"),
    ],
    ids=lambda setting: setting.name,
)
def test_a_setting_survives_json_and_any_config(setting):
    assert Setting.from_json(json.loads(json.dumps(setting.to_json()))) == setting
    cfg = with_setting(load_config("coco/instance/swin_large_fast"), setting)
    assert Setting.from_config(cfg) == setting


def test_a_config_is_applied_once_and_removed_whole(tiny_config):
    options = ["MODEL.PRECISION", "bf16", "INPUT.SCALE_TEST", 0.5, "MODEL.TOKEN_ADAPTER.L_M", 2]
    cfg, photo = load_config(tiny_config, options), np.zeros((64, 96, 3), np.uint8)
    with mock.patch.object(hook, "apply_setting", wraps=apply_setting) as applied:
        model = load_model(cfg)
    assert applied.call_count == 1 and setting_of(model) == Setting.from_config(cfg)
    plain, model = load_model(load_config(tiny_config)), token_adapter.remove(model)
    close(*(one([one.prepare(photo)])[0]["sem_seg"] for one in (model, plain)), 0)


def test_only_one_function_sets_a_precision():
    files = {*PACKAGE.rglob("*.py"), *(PACKAGE / "projects").rglob("*.py")}
    assert {p.name for p in files if "set_precision(" in p.read_text()} == {
        "apply.py",
        "precision.py",
    }
