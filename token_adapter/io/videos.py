"""Reading and writing video files, through PyAV."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.stream import Disposition
from numpy.typing import NDArray
from PIL import Image

from token_adapter.errors import InputError
from token_adapter.io.photos import read_photo

TICKS = 90_000  # per second, in the videos that we write
LONGEST_SIDE, MOST_PIXELS = 8192, 8192 * 4320  # of H.264's highest level
LONGEST_FRAME = 3600 * TICKS  # MP4 counts a frame's ticks in 31 bits, so a longer one is repeated
# FFmpeg plays any text as a terminal would, and a file of zeros as a karaoke disc.
_ANYTHING = "ansi", "bintext", "xbin", "idf", "cdgraphics"
# Before version 19, a title that is not UTF-8 fails the whole file.
_ANY_TITLE: Any = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
_BT_709 = 1  # FFmpeg's number for that matrix, those primaries and that transfer curve


class Frame(NamedTuple):
    """One picture of a file. `read` gives RGB (H, W, 3), until the next frame is asked for."""

    read: Callable[[], NDArray[np.uint8]]
    number: int | None = None  # none for a file's only picture
    time: float | None = None  # seconds since the first frame; none for a page
    duration: float = 0


class NotAVideoError(InputError):
    """FFmpeg finds no moving pictures in the file."""


@contextmanager
def opened_video(path: Path, kind: str | None = None) -> Iterator[Any]:
    """Yield the file's video stream. `kind` is FFmpeg's name for the format, if that is known."""
    try:
        # With no protocol allowed, a playlist cannot bring in other files or addresses.
        options = {"protocol_whitelist": "none"}
        with (
            path.open("rb") as file,
            av.open(file, "r", kind, container_options=options, **_ANY_TITLE) as container,
        ):
            streams = [stream for stream in container.streams.video if _is_moving(stream)]
            # FFmpeg takes any file that has a JPEG inside, such as a PDF, for Motion JPEG.
            if not streams or (container.format.name == "mjpeg" and not is_named_mjpeg(path)):
                raise NotAVideoError(f"cannot read {path}: it holds no video that FFmpeg decodes")
            best = container.streams.best("video")
            yield best if best in streams else streams[0]
    except (av.FFmpegError, OSError) as error:
        raise NotAVideoError(f"cannot read {path}: {error.strerror}") from error


def is_named_mjpeg(path: Path) -> bool:
    """Bare Motion JPEG is one JPEG after another, so only its name tells it from a photo."""
    return path.suffix[1:].lower() in av.ContainerFormat("mjpeg").extensions


def _is_moving(stream: Any) -> bool:
    container, codec = stream.container, stream.codec_context
    is_still = (
        container.format.name == "image2"
        or container.format.name.endswith("_pipe")
        or (container.duration is None and stream.frames == 1)  # an item of a HEIF file
        or stream.disposition & Disposition.attached_pic
    )
    return not is_still and codec is not None and codec.name not in _ANYTHING


def video_frames(path: Path, kind: str | None = None) -> Iterator[Frame]:
    """Yield frames as a player shows them. A damaged video raises at its first fault."""
    with _complaints() as complaints, opened_video(path, kind) as stream:
        start, time, duration, number = None, 0.0, 0.0, -1
        for number, frame in enumerate(_decoded(stream, path.stat().st_size, complaints)):
            if frame is None:
                raise InputError(f"{path} is damaged or breaks off at {time + duration:.2f} s")
            if number == 0:
                side = frame.side_data.get("DISPLAYMATRIX")
                matrix = np.frombuffer(bytes(side), np.int32) if side else np.eye(3).flatten()
            # AVI stores no time of presentation, and FFmpeg's guess is wrong for B-frames.
            stamp = frame.dts if stream.container.format.name == "avi" else frame.pts
            if stamp is None:  # as in a bare stream
                time += duration
            else:
                stored = float(stamp * stream.time_base)
                if start is None or stored - start <= time:  # joined recordings start anew
                    start = stored - (time + duration)
                time = stored - start
            duration = float(frame.duration * stream.time_base or 1 / (stream.guessed_rate or 25))
            read = partial(_as_shown, frame, stream.sample_aspect_ratio or 1, matrix)
            yield Frame(read, number, time, duration)
        if number < 0:
            raise InputError(f"cannot read {path}: none of its frames can be decoded")


def _decoded(stream: Any, file_size: int, complaints: list[Any]) -> Iterator[Any]:
    """Yield a stream's frames, and None at a fault."""
    container, codec = stream.container, stream.codec_context
    codec.thread_count = 1  # threads lose the marks of damage
    has_begun = is_cut = False  # a broadcast is recorded from any frame on, so faults may lead
    try:
        for packet in chain((packet for packet in container.demux() if packet.size), [None]):
            # Matroska's reader steps over damage, and tells only the log.
            names = {name for _, name, _ in complaints}
            complaints.clear()
            if "matroska" in container.format.name and container.format.name in names:
                yield None
            if packet is not None:  # which flushes the decoder
                is_cut = packet.is_corrupt  # in mid-file it also marks where recordings were joined
                has_begun |= packet.stream is stream and packet.is_keyframe
            if has_begun and (packet is None or packet.stream is stream):
                yield from (None if frame.is_corrupt else frame for frame in codec.decode(packet))
    except av.FFmpegError:
        yield None
    index = stream.index_entries
    if is_cut or (len(index) > 0 and index[-1].pos + index[-1].size > file_size):
        yield None


@contextmanager
def _complaints() -> Iterator[list[Any]]:
    """Collect the errors that FFmpeg logs."""
    level, skips = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as complaints:
            yield complaints
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips)


def _as_shown(frame: Any, pixel_aspect: float, matrix: NDArray[Any]) -> NDArray[np.uint8]:
    """Make the pixels square, then turn and mirror them by the display matrix (9,)."""
    pixels = frame.to_ndarray(format="rgb24", width=max(1, round(frame.width * pixel_aspect)))
    a, b, _, c, d = matrix[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1].copy()


def write_video(path: Path, pictures: Iterable[tuple[float, bytes]], end: float) -> None:
    """Join picture files, each with its time in seconds, as H.264 that browsers play."""
    try:
        with av.open(str(path.absolute()), "w", "mp4", {"movflags": "faststart"}) as container:
            stream, durations, stop = None, dict[int, int](), 0

            def mux(packets: list[Any]) -> None:
                for packet in packets:
                    packet.duration = durations.pop(packet.pts)
                    container.mux(packet)

            for (time, file), (following, _) in pairwise(chain(pictures, [(end, b"")])):
                picture = _even(file)
                stream = stream or _add_h264(container, picture.size, following - time)
                frame = _fitted(picture, stream.codec_context)
                start = max(stop, round(time * TICKS))
                stop = max(start + 1, round(following * TICKS))
                for tick in range(start, stop, LONGEST_FRAME):
                    frame.pts, durations[tick] = tick, min(stop - tick, LONGEST_FRAME)
                    mux(stream.encode(frame))
            mux(stream.encode() if stream else [])
    except av.FFmpegError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def _even(file: bytes) -> Image.Image:
    """Decode a picture. An odd side gains a line, as the format needs."""
    pixels = read_photo(io.BytesIO(file))
    height, width = pixels.shape[:2]
    return Image.fromarray(np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge"))


def _fitted(picture: Image.Image, codec: Any) -> Any:
    """Return a frame of the video's size, with black margins if the picture has another shape."""
    if picture.size != (codec.width, codec.height):
        scale = min(codec.width / picture.width, codec.height / picture.height)
        width, height = (max(1, round(scale * side)) for side in picture.size)
        left, top = (width - codec.width) // 2, (height - codec.height) // 2
        picture = picture.resize((width, height))
        picture = picture.crop((left, top, left + codec.width, top + codec.height))
    frame = av.VideoFrame.from_image(picture).reformat(
        format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
    )
    frame.time_base = codec.time_base
    return frame


def _add_h264(container: Any, size: tuple[int, int], interval: float) -> Any:
    # The rate only guides the encoder. Without B-frames, uneven times keep their durations.
    rate = round(1 / min(max(interval, 1 / 240), 1))
    stream = container.add_stream("libx264", rate, {"preset": "veryfast", "crf": "20", "bf": "0"})
    scale = min(1, LONGEST_SIDE / max(size), math.sqrt(MOST_PIXELS / math.prod(size)))
    codec = stream.codec_context
    codec.width, codec.height = (2 * max(1, round(scale * side / 2)) for side in size)
    codec.pix_fmt = "yuv420p"
    codec.colorspace = codec.color_primaries = codec.color_trc = _BT_709
    stream.time_base = codec.time_base = Fraction(1, TICKS)
    return stream
