from __future__ import annotations

from typing import Any

import numpy as np
from detectron2.config import CfgNode
from numpy.typing import NDArray

import token_adapter.d2  # noqa: F401  (registers the models)
from token_adapter.modeling import inputs
from token_adapter.modeling.meta_arch import architecture


class InputMaker(inputs.InputMaker):
    """Follows the protocol of whichever model the config names."""

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self._own = architecture(cfg).input_maker(cfg)
        vars(self).update(vars(self._own), fitted=self._own.fitted)

    def __call__(self, photo: NDArray[np.uint8]) -> dict[str, Any]:
        return self._own(photo)
