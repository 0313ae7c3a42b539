"""What `calibrate` learns of a model, and its file.

`maps` has three for each block, all of its layer-normalised input: the parts of a `Scorer`, such
as `stack2.5.kinds`; `stack2.5.next`, the next block's normalised input; and `stack2.5.change`.
A span chains them, so one calibration serves every span of its stack.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from token_adapter.errors import InputError
from token_adapter.files import refuse_foreign, replacing
from token_adapter.reduction.focus import selection_steps
from token_adapter.reduction.scoring import Scorer
from token_adapter.reduction.table import METHODS
from token_adapter.settings import Span

FORMAT, VERSION = "token-adapter calibration", 1
ENCODER = "encoder"
HOW = "token-adapter calibrate PHOTOS --config CONFIG --output FILE.safetensors"
PACKAGED = Path(__file__).parents[1] / "configs"


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    maps: dict[str, Tensor]
    ranges: dict[str, Tensor]  # of the linear layers' inputs, for int8
    signatures: dict[str, Tensor]  # of the weights
    model: str  # the class that the names of `ranges` belong to
    photos: int
    staged: bool  # whether a span's stage says which stack it is in

    def __deepcopy__(self, memo: Any) -> Calibration:
        return self

    def prefix(self, stage: int) -> str:
        return f"stack{stage - 1 if self.staged else 0}"

    def scorer(self, block: str, device: torch.device) -> Scorer:
        return Scorer(
            *(self.maps[block + part].to(device, torch.float32) for part in Scorer._fields)
        )

    def serves(self, span: Span) -> bool:
        return not METHODS[span.method].calibrated or self.maps.keys() >= {*self._needed(span)}

    def _needed(self, span: Span) -> list[str]:
        blocks = [f"{self.prefix(span.stage)}.{span.l_b + i}." for i in range(span.l_m)]
        scorers = [blocks[i] + part for i in selection_steps(span) for part in Scorer._fields]
        return [b + "change" for b in blocks] + [b + "next" for b in blocks[:-1]] + scorers

    def for_spans(self, spans: Iterable[Span], encoder: bool = True) -> Calibration:
        """Keep only what `spans` need, at any ratios, for a smaller file."""
        wanted = [f"{ENCODER}."] * encoder
        wanted += [name for span in spans for name in self._needed(span)]
        maps = {name: value for name, value in self.maps.items() if name.startswith(tuple(wanted))}
        return replace(self, maps=maps)

    def save(self, path: str | Path) -> None:
        from safetensors.torch import save

        refuse_foreign(Path(path), is_calibration)
        tensors = {f"maps/{name}": value for name, value in self.maps.items()}
        tensors |= {f"ranges/{name}": value.contiguous() for name, value in self.ranges.items()}
        tensors["signatures"] = torch.stack(list(self.signatures.values()))
        facts = {"model": self.model, "photos": self.photos, "staged": self.staged}
        facts |= {"version": VERSION, "weights": list(self.signatures)}
        with replacing(Path(path)) as scratch:  # `save_file` would let only its owner read it
            scratch.write_bytes(save(tensors, {FORMAT: json.dumps(facts)}))


def load_calibration(path: str | Path) -> Calibration:
    """Read what `Calibration.save` wrote. `token-adapter://` names a packaged file."""
    from safetensors import SafetensorError, safe_open

    found = locate_calibration(path)
    try:
        with safe_open(found, "pt") as file:
            facts = json.loads((file.metadata() or {})[FORMAT])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is cut short or not a calibration. Make one: {HOW}") from error
    if facts["version"] > VERSION:
        raise InputError(f"{path} has format {facts['version']}: update Token Adapter to read it")
    maps, ranges = (
        {name.removeprefix(part): value for name, value in tensors.items() if name.startswith(part)}
        for part in ("maps/", "ranges/")
    )
    signatures = dict(zip(facts["weights"], tensors["signatures"], strict=True))
    return Calibration(maps, ranges, signatures, facts["model"], facts["photos"], facts["staged"])


def locate_calibration(source: str | Path) -> Path:
    name = str(source).removeprefix("token-adapter://")
    path = Path(name).expanduser() if name == str(source) else PACKAGED / name
    if not path.is_file():
        raise InputError(f"there is no calibration {source}. Make one: {HOW}")
    return path


def is_calibration(path: Path) -> bool:
    try:
        load_calibration(path)
    except InputError:
        return False
    return True
