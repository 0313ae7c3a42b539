"""Running a model on many inputs: in batches that change no result, and past fp16's overflows."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from detectron2.config import CfgNode
from numpy.typing import NDArray

from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.engine.finite import FiniteWatch
from token_adapter.d2.modeling.inputs import InputMaker
from token_adapter.d2.modeling.meta_arch import MetaArch
from token_adapter.errors import InputError
from token_adapter.io.photos import photo_size
from token_adapter.io.threads import ahead
from token_adapter.measure.timer import Mark, PartTimer
from token_adapter.ops.graphs import drop_graphs, without_graphs
from token_adapter.ops.windows import Size
from token_adapter.patch.apply import applied_to, apply_setting, setting_of
from token_adapter.patch.copies import twin

logger = logging.getLogger(__name__)

GPU_BATCH = 8
Output = TypeVar("Output")
Call = Callable[[Any, list[Record]], Iterable[Output]]  # from a model and a batch
_RECOVERABLE = FloatingPointError, torch.OutOfMemoryError


def batch_size(cfg: CfgNode) -> int:
    if cfg.TEST.IMS_PER_BATCH < 0:
        raise InputError(
            f"TEST.IMS_PER_BATCH must be 0 (automatic) or more, got {cfg.TEST.IMS_PER_BATCH}"
        )
    return cfg.TEST.IMS_PER_BATCH or (GPU_BATCH if cfg.MODEL.DEVICE.startswith("cuda") else 1)


def by_shape(sizes: Sequence[Size]) -> list[int]:
    """Order photos so that inputs of one padded size follow each other: resizing keeps a shape."""
    return sorted(range(len(sizes)), key=lambda at: (sizes[at][0] / sizes[at][1], sizes[at]))


def record_size(record: Record) -> Size:
    known = "height" in record
    return (record["height"], record["width"]) if known else photo_size(record["file_name"])


def dataset_input(prepare: InputMaker, record: Record, photo: NDArray[np.uint8]) -> Record:
    names = {key: record[key] for key in ("file_name", "image_id") if key in record}
    return names | prepare.of_record(photo, record)


def batch_key(model: Any, item: Record) -> Size | None:
    return model.batch_key(item) if isinstance(model, MetaArch) else None


def _float32_twin(model: Any) -> Any:
    setting, calibration = applied_to(model)
    return apply_setting(twin(model, True), replace(setting, precision="fp32"), calibration)


@dataclass
class Finished(Generic[Output]):
    output: Output
    seconds: dict[str, float]  # by part; an image has its share of its batch's
    overflowed: bool = False


class _Started(NamedTuple):
    batch: list[Record]
    outputs: Iterator[Record] | None  # None if the device's memory ran out
    watch: FiniteWatch
    timer: PartTimer


class Runner:
    """Only inputs of one padded size share a batch, so each gets the result that it has alone.

    A batch that the device's memory cannot hold is halved, and so are the later ones of its size.
    An input that overflows fp16 runs again, on the model that `in_float32` makes.
    """

    def __init__(self, size: int, in_float32: Callable[[Any], Any] = _float32_twin) -> None:
        self.size, self._in_float32 = size, in_float32
        self._most_pixels = math.inf  # of a batch
        self._twins = WeakKeyDictionary[Any, Any]()

    @torch.no_grad()
    def run(self, model: Any, items: Sequence[Record], call: Call[Output]) -> list[Output]:
        """Return what `call` makes of each of `items`, which have any sizes."""
        places, outputs = defaultdict[Hashable, list[int]](list), dict[int, Output]()
        for place, item in enumerate(items):
            places[batch_key(model, item)].append(place)
        for own in places.values():
            batches = self.batches(model, (items[place] for place in own))
            found = (one for batch in batches for one in self._checked(model, batch, call))
            outputs.update(zip(own, found, strict=True))
        return [outputs[place] for place in range(len(items))]

    def batches(self, model: Any, items: Iterable[Record]) -> Iterator[list[Record]]:
        """Group neighbours."""
        for key, alike in groupby(items, partial(batch_key, model)):
            while batch := list(islice(alike, self._size_for(key))):
                yield batch

    def _size_for(self, key: Size | None) -> int:
        return int(max(1, min(self.size, self._most_pixels / math.prod(key)))) if key else 1

    def _checked(self, model: Any, batch: list[Record], call: Call[Output]) -> list[Output]:
        try:
            with FiniteWatch(model) as watch:
                outputs = list(call(model, batch))
            watch.check(outputs)
            return outputs
        except _RECOVERABLE as error:
            fault = type(error)  # its traceback holds the failed pass's memory
        return self._recover(model, batch, call, fault)

    def _recover(
        self, model: Any, batch: list[Record], call: Call[Output], fault: type[Exception]
    ) -> list[Output]:
        name, precision = batch[0].get("file_name", "the photo"), setting_of(model).precision
        if fault is torch.OutOfMemoryError:
            drop_graphs()
            if len(batch) == 1:
                raise InputError(f"the device's memory does not hold {name}, even alone")
            pixels = len(batch) // 2 * math.prod(batch_key(model, batch[0]) or ())
            self._most_pixels = min(self._most_pixels, pixels)
            logger.warning("the device's memory does not hold %d images: trying half", len(batch))
            return self.run(model, batch, call)
        if len(batch) > 1:
            return [one for item in batch for one in self._checked(model, [item], call)]
        if precision != "fp16":
            hint = "try fp32" if precision != "fp32" else "the weights may be damaged"
            raise FloatingPointError(
                f"the model's outputs for {name} are not finite in {precision}: {hint}"
            )
        level = logging.INFO if model in self._twins else logging.WARNING
        logger.log(
            level, "%s overflows fp16, so it runs in fp32, as will any other that does", name
        )
        if model not in self._twins:
            self._twins[model] = self._in_float32(model)
        with without_graphs():
            return self._checked(self._twins[model], batch, call)

    def stream(
        self, model: Any, items: Iterable[Record], convert: Callable[[Record], Output]
    ) -> Generator[Finished[Output]]:
        """Yield, in order, what `convert` makes of each output.

        Where the network runs by itself, as on a GPU, one batch is post-processed and converted in
        a thread, and on a stream of its own, while the device already has the next.
        """
        device = model.device
        stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        threads = int(isinstance(model, MetaArch) and model.is_asynchronous)

        def finish(started: _Started) -> tuple[list[Record], Any]:
            with torch.cuda.stream(stream) if stream else nullcontext():
                try:
                    return started.batch, _finish(started, device, convert)
                except _RECOVERABLE as error:
                    return started.batch, type(error)

        def again(other: Any, batch: list[Record]) -> list[Finished[Output]]:
            outputs = _finish(_start(other, batch), device, convert)
            return [replace(one, overflowed=other is not model) for one in outputs]

        started = (_start(model, batch) for batch in self.batches(model, items))
        with closing(ahead(finish, started, threads)) as finished:
            for batch, outputs in finished:
                is_fault = isinstance(outputs, type)
                yield from self._recover(model, batch, again, outputs) if is_fault else outputs


@torch.no_grad()
def _start(model: Any, batch: list[Record]) -> _Started:
    outputs = None
    with FiniteWatch(model) as watch, PartTimer(model) as timer, suppress(torch.OutOfMemoryError):
        outputs = model.start(batch) if isinstance(model, MetaArch) else iter(model(batch))
    return _Started(batch, outputs, watch, timer)


@torch.no_grad()
def _finish(
    started: _Started, device: torch.device, convert: Callable[[Record], Output]
) -> list[Finished[Output]]:
    if started.outputs is None:
        raise torch.OutOfMemoryError
    # Reading the time waits for the network, whose tensors another stream may then use.
    shared = {part: value / len(started.batch) for part, value in started.timer.seconds().items()}
    started.watch.check()
    finished, before = [], Mark(device)
    for output in started.outputs:
        started.watch.check(output)
        made = Mark(device)
        converted, after = convert(output), Mark(device)
        own = {
            "postprocessing": shared["postprocessing"] + (made - before),
            "scoring": after - made,
        }
        finished.append(Finished(converted, shared | own))
        before = after
    return finished
