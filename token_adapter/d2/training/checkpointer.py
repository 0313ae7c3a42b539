"""Training checkpoints that are written whole or not at all, and read without running code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer

from token_adapter.d2.checkpoints.files import CLASSES_KEY, read_checkpoint
from token_adapter.d2.checkpoints.weights import load_weights
from token_adapter.errors import InputError
from token_adapter.files import replacing, write_text


class Checkpointer(DetectionCheckpointer):
    classes: Sequence[Mapping[str, Any]] = ()  # saved too, so that no training labels are needed

    def save(self, name: str, **extra: Any) -> None:
        if not self.save_to_disk:
            return
        state = {key: part.state_dict() for key, part in self.checkpointables.items()}
        state[CLASSES_KEY] = [dict(category) for category in self.classes]
        path = Path(self.save_dir, f"{name}.pth")
        with replacing(path) as scratch, scratch.open("wb") as file:
            try:
                torch.save({"model": self.model.state_dict(), **state, **extra}, file)
            except RuntimeError as error:  # closing the archive fails too, and hides the cause
                raise error.__context__ or error from None
        write_text(path.with_name("last_checkpoint"), path.name)

    def resume(self) -> None:
        """Restore the weights, the optimiser and the iteration from the last checkpoint."""
        path = Path(self.get_checkpoint_file())
        contents = read_checkpoint(path)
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
