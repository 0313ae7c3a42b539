"""Token Adapter inside Detectron2: configs, models, datasets and evaluation."""

from token_adapter.hosts.versions import require_library

require_library(
    "detectron2",
    "Run `make env` in a checkout of Token Adapter, or `conda install -c conda-forge detectron2`, "
    "which brings a torch and a Pillow that suit it",
    "modeling",
    "data",
)
require_library("cv2", "Run `pip install --upgrade opencv-python-headless`")

from detectron2.utils.file_io import PathManager
from iopath.common.file_io import g_pathmgr

from token_adapter.d2.checkpoint.locating import PackagedFiles
from token_adapter.d2.data.own_data import register_sample
from token_adapter.d2.data.semantic_data import register_semantic_datasets
from token_adapter.d2.engine.predictor import Predictor
from token_adapter.d2.modeling.build import load_model
from token_adapter.d2.modeling.config import add_token_adapter_config, load_config
from token_adapter.d2.modeling.hook import attach
from token_adapter.d2.modeling.model_folder import save_model_folder

register_semantic_datasets()
register_sample()
PathManager.register_handler(PackagedFiles())
for _manager in (PathManager, g_pathmgr):
    _manager.set_logging(False)  # iopath's telemetry fails with a traceback

__all__ = [
    "Predictor",
    "add_token_adapter_config",
    "attach",
    "load_config",
    "load_model",
    "save_model_folder",
]
