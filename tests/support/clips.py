"""Small video files, written with PyAV alone."""

from fractions import Fraction

import av
import numpy as np


def shades(count, size=(64, 96)):
    """Frames that tell their number by their brightness, under a band of noise."""
    frames = np.empty((count, *size, 3), np.uint8)
    frames[:] = (20 + 5 * np.arange(count) % 220)[:, None, None, None]
    frames[:, : size[0] // 2] = np.random.RandomState(0).randint(256, size=size[1])[:, None]
    frames[:, : size[0] // 4] = np.random.RandomState(1).randint(256, size=(count, 1, size[1], 3))
    return frames


def write_clip(path, frames, times=None, rate=10, codec="libx264", format=None, **options):
    """`options` go to the encoder, but for `muxer`, `aspect`, `sound` in seconds, and `pix_fmt`."""
    with av.open(str(path), "w", format, options.pop("muxer", {})) as container:
        aspect, sound = options.pop("aspect", 1), options.pop("sound", 0)
        pixel_format = options.pop("pix_fmt", "yuv420p")
        stream = container.add_stream(codec, rate, {k: str(v) for k, v in options.items()})
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt, encoder.sample_aspect_ratio = pixel_format, Fraction(aspect)
        audio = sound and container.add_stream("mp2", 32000, layout="mono")
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = round(times[number] * rate) if times else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = np.zeros((1, 32000 * sound), np.int16)
            frame = av.AudioFrame.from_ndarray(silence, "s16", "mono")
            frame.sample_rate, frame.pts = 32000, 0
            container.mux([*audio.encode(frame), *audio.encode()])
    return path


def played(path):
    """Return the codec, each frame's time, the frames, and the length in seconds."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
        pixels = [frame.to_ndarray(format="rgb24") for frame in frames]
        codec = container.streams.video[0].codec_context.name
        return codec, [frame.time for frame in frames], pixels, container.duration / 1e6
