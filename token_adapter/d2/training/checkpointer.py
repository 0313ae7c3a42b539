"""Training checkpoints that are written whole or not at all, and read without running code."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer

from token_adapter.d2.checkpoints.files import read_checkpoint
from token_adapter.d2.checkpoints.weights import load_weights
from token_adapter.files import replacing, write_text


class Checkpointer(DetectionCheckpointer):
    def save(self, name: str, **extra: Any) -> None:
        if not self.save_to_disk:
            return
        state = {key: part.state_dict() for key, part in self.checkpointables.items()}
        path = Path(self.save_dir, f"{name}.pth")
        with replacing(path) as scratch, scratch.open("wb") as file:
            torch.save({"model": self.model.state_dict(), **state, **extra}, file)
        write_text(path.with_name("last_checkpoint"), path.name)

    def resume(self) -> None:
        """Restore the weights, the optimiser and the iteration from the last checkpoint."""
        path = Path(self.get_checkpoint_file())
        contents = read_checkpoint(path)
        load_weights(self.model, contents["model"], str(path))
        for key, part in self.checkpointables.items():
            part.load_state_dict(contents[key])
