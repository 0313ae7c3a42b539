"""Training checkpoints that are written whole or not at all, and read without running code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode

from token_adapter.d2.checkpoint.files import CLASSES_KEY, RECORD_KEY, read_checkpoint
from token_adapter.d2.checkpoint.weights import load_weights
from token_adapter.d2.modeling.record import check_record, config_record
from token_adapter.errors import InputError
from token_adapter.io.writing import Outputs, save_tensors


class Checkpointer(DetectionCheckpointer):
    classes: Sequence[Mapping[str, Any]] = ()  # saved too, so that no training labels are needed
    outputs: Outputs  # of `save_dir`
    cfg: CfgNode

    def save(self, name: str, **extra: Any) -> None:
        if not self.save_to_disk:
            return
        state = {key: part.state_dict() for key, part in self.checkpointables.items()}
        state[CLASSES_KEY] = [dict(category) for category in self.classes]
        state[RECORD_KEY] = config_record(self.cfg)
        with self.outputs.writing(f"{name}.pth") as scratch:
            save_tensors({"model": self.model.state_dict(), **state, **extra}, scratch)
        self.outputs.write_text("last_checkpoint", f"{name}.pth")

    def resume(self) -> None:
        """Restore the weights, the optimiser and the iteration from the last checkpoint."""
        path = Path(self.get_checkpoint_file())
        contents = read_checkpoint(path)
        check_record(contents.get(RECORD_KEY, {}), self.cfg, contents["model"], path)
        load_weights(self.model, contents["model"], str(path))
        try:
            for key, part in self.checkpointables.items():
                part.load_state_dict(contents[key])
        except (KeyError, ValueError) as error:
            raise InputError(
                f"cannot resume {path}: its optimiser does not group the layers as this config "
                "does. Start from it as MODEL.WEIGHTS, with another OUTPUT_DIR"
            ) from error


def last_checkpoint(folder: Path) -> Path | None:
    pointer = folder / "last_checkpoint"
    return folder / pointer.read_text().strip() if pointer.exists() else None
