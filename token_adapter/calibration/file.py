"""What `calibrate` learns of a model, and its file.

`maps` has three for each block, all of its layer-normalised input: the parts of a `Scorer`, such
as `stack2.5.kinds`; `stack2.5.next`, the next block's normalised input; and `stack2.5.change`.
A span chains them, so one calibration serves every span of its stack.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.hosts.discovery import find_backbone
from token_adapter.io.digest import tensors_digest
from token_adapter.io.writing import Outputs
from token_adapter.reduction.focus import selection_steps
from token_adapter.reduction.methods import is_calibrated
from token_adapter.reduction.shrunk import Scorer
from token_adapter.reduction.span import Span
from token_adapter.setting import Setting

FORMAT, VERSION = "token-adapter calibration", 3  # formats 1 and 2 also hold ranges, for int8
SAMPLES, _BLOCK = 8, "block "  # values in a weight's signature; how a block's are named
ENCODER = "encoder"
HOW = "token-adapter calibrate PHOTOS --config CONFIG --output FILE.safetensors"
PACKAGED = Path(__file__).parents[1] / "configs"


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    maps: dict[str, Tensor]
    signatures: dict[str, Tensor]  # of the weights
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
        return not is_calibrated(span.method) or self.maps.keys() >= {*self._needed(span)}

    def covers(self, setting: Setting) -> bool:
        has_encoder = f"{ENCODER}.0.kinds" in self.maps
        return all(map(self.serves, setting.spans)) and (has_encoder or not setting.stops_queries)

    def _needed(self, span: Span) -> list[str]:
        blocks = [f"{self.prefix(span.stage)}.{span.l_b + i}." for i in range(span.l_m)]
        scorers = [blocks[i] + part for i in selection_steps(span) for part in Scorer._fields]
        return [b + "change" for b in blocks] + [b + "next" for b in blocks[:-1]] + scorers

    def trimmed(self, spans: Iterable[Span], encoder: bool = False) -> Calibration:
        """Keep only what `spans` and the `encoder` need, at any ratios, for a smaller file."""
        wanted = [name for span in spans for name in self._needed(span)]
        if encoder:
            wanted.append(f"{ENCODER}.")
        maps = {name: value for name, value in self.maps.items() if name.startswith(tuple(wanted))}
        return replace(self, maps=maps)

    def for_setting(self, setting: Setting) -> Calibration:
        return self.trimmed(setting.calibrated_spans, setting.stops_queries)

    def following(self, model: nn.Module) -> Calibration:
        """Return the same maps for weights that have been trained with them."""
        return replace(self, signatures=signatures_of(model))

    def to_bytes(self) -> bytes:
        from safetensors.torch import save

        tensors = {f"maps/{name}": value for name, value in self.maps.items()}
        tensors["signatures"] = torch.stack(list(self.signatures.values()))
        facts: dict[str, object] = {"photos": self.photos, "staged": self.staged}
        facts |= {"version": VERSION, "weights": list(self.signatures)}
        facts["digest"] = tensors_digest(tensors)
        return save(tensors, {FORMAT: json.dumps(facts)})

    def save(self, path: str | Path) -> None:
        Outputs(Path(path).parent).write_bytes(Path(path).name, self.to_bytes())


def load_calibration(path: str | Path) -> Calibration:
    """Read what `Calibration.save` wrote. `token-adapter://` names a packaged file."""
    from safetensors import SafetensorError, safe_open

    file_path = locate_calibration(path)
    try:
        with safe_open(file_path, "pt") as file:
            facts = json.loads((file.metadata() or {})[FORMAT])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is cut short or not a calibration. Make one: {HOW}") from error
    if facts["version"] > VERSION:
        raise InputError(f"{path} has format {facts['version']}: update Token Adapter to read it")
    if facts["version"] > 1 and facts["digest"] != tensors_digest(tensors):  # format 1 had none
        raise InputError(f"{path} is damaged. Copy it again, or make one: {HOW}")
    maps = {
        name.removeprefix("maps/"): value
        for name, value in tensors.items()
        if name.startswith("maps/")
    }
    signatures = dict(zip(facts["weights"], tensors["signatures"], strict=True))
    return Calibration(maps, signatures, facts["photos"], facts["staged"])


def locate_calibration(source: str | Path) -> Path:
    name = str(source).removeprefix("token-adapter://")
    path = Path(name).expanduser() if name == str(source) else PACKAGED / name
    if not path.is_file():
        raise InputError(f"there is no calibration {source}. Make one: {HOW}")
    return path


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Blocks are named by their position, which is the same whatever module holds the backbone."""
    names = {id(weight): f"{type(model).__name__}.{n}" for n, weight in model.named_parameters()}
    with suppress(UnsupportedModelError):  # an encoder can be calibrated behind a ResNet
        for stack_index, stack in enumerate(find_backbone(model).stages):
            for index, block in enumerate(stack):
                for name, weight in block.named_parameters():
                    names[id(weight)] = f"{_BLOCK}{stack_index}.{index}.{name}"
    return {names[id(weight)]: weight for weight in model.parameters() if weight.numel()}


def signatures_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: signature(weight) for name, weight in named_weights(model).items()}


def signature(weight: Tensor) -> Tensor:
    """Return the rounding of the weight's type, its length, and some of its values."""
    values = weight.detach().flatten()
    samples = values[torch.arange(SAMPLES, device=values.device) * len(values) // SAMPLES].float()
    length = torch.linalg.vector_norm(values, dtype=torch.float32)
    # Values that were stored in a low precision have its rounding, whatever holds them now.
    halves = torch.bfloat16, torch.float16
    types = [dtype for dtype in halves if torch.equal(samples.to(dtype).float(), samples)]
    rounding = max(torch.finfo(dtype).eps for dtype in (weight.dtype, *types))
    return torch.cat([torch.tensor([rounding]), length[None].cpu(), samples.cpu()])


def first_difference(model: nn.Module, signatures: dict[str, Tensor]) -> str | None:
    """Name a weight that differs. Outside the blocks, only weights that both have are compared."""
    weights = named_weights(model)
    if not weights.keys() & signatures.keys():
        return "every weight"
    for name, weight in weights.items():
        if name not in signatures:
            if name.startswith(_BLOCK):
                return name
        elif not weight.is_meta:
            actual, stored = signature(weight), signatures[name]
            rounding = max(float(actual[0]), float(stored[0]))
            # Summing in another order moves the length by more than one rounding.
            same_length = torch.allclose(actual[1], stored[1], max(rounding, 1e-3), 1e-7)
            if not (same_length and torch.allclose(actual[2:], stored[2:], rounding, 1e-7)):
                return name
    return None


def check_weights(model: nn.Module, calibration: Calibration) -> None:
    if name := first_difference(model, calibration.signatures):
        raise InputError(f"the calibration is for other weights ({name} differs). Make one: {HOW}")
