"""Videos as cameras and editors leave them, whole and damaged."""

import io
import resource
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.support.clips import played, shades, write_clip
from token_adapter.errors import InputError
from token_adapter.io.media import is_media, read_frames
from token_adapter.io.videos import write_video

UNEVEN = [0, 0.1, 0.2, 0.3, 2.0, 3.9]
KINDS = {
    "a.mp4": {"muxer": {"movflags": "faststart"}},
    "fragments.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "hevc.mov": {
        "codec": "libx265",
        "muxer": {"movflags": "faststart"},
        "x265-params": "log-level=none",
    },
    "a.mkv": {},
    "a.webm": {"codec": "libvpx"},
    "a.avi": {"codec": "mpeg4", "qmax": 2},
    "b-frames.avi": {"x264-params": "b-adapt=0:scenecut=0"},
    "a.flv": {},
    "a.wmv": {"codec": "wmv2"},
    "a.MTS": {"format": "mpegts"},
    "a.mpg": {"codec": "mpeg2video"},
    "a.h264": {},
    "a.mjpeg": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "clip.jpg": {"format": "mp4", "muxer": {"movflags": "faststart"}},
    "50% of a: b": {"format": "matroska"},
}


def numbers(frames):
    return [round((frame.read()[-4:].mean() - 20) / 5) for frame in frames]


def files(frames):
    for pixels in frames:
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        yield file.getvalue()


@pytest.mark.parametrize("name", KINDS)
def test_a_whole_video_gives_every_frame_at_its_time(tmp_path, name):
    path = write_clip(tmp_path / name, shades(20), rate=25, g=8, **KINDS[name])
    assert is_media(path) and numbers(read_frames(path)) == list(range(20))
    assert [frame.time for frame in read_frames(path)] == pytest.approx(np.arange(20) / 25)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.MTS"])
def test_uneven_times_and_longer_sound_are_no_damage(tmp_path, name):
    path = write_clip(tmp_path / name, shades(6), UNEVEN, sound=6, **KINDS[name])
    assert [frame.time for frame in read_frames(path)] == pytest.approx(UNEVEN)


def test_a_clip_trimmed_without_encoding_is_whole(tmp_path):
    times = [(number - 6) / 10 for number in range(10)]  # an edit list hides those before 0
    path = write_clip(tmp_path / "a.mp4", shades(10), times)
    assert numbers(read_frames(path)) == [6, 7, 8, 9]


def test_joined_recordings_are_whole(tmp_path):
    path = write_clip(tmp_path / "a.ts", shades(20))
    path.write_bytes(2 * path.read_bytes())
    assert [frame.time for frame in read_frames(path)] == pytest.approx(np.arange(40) / 10)


@pytest.mark.parametrize(
    "options",
    [
        {"x264-params": "open-gop=1:scenecut=0:b-adapt=0"},
        {"codec": "libx265", "x265-params": "log-level=none:scenecut=0"},
        {"codec": "mpeg2video", "bf": 2, "qmax": 2},
        {"codec": "mpeg4", "bf": 2, "qmax": 2},
    ],
)
def test_a_recording_may_begin_between_key_frames(tmp_path, options):
    path = write_clip(tmp_path / "a.ts", shades(30), rate=25, g=6, **options)
    with av.open(str(path)) as container:
        start = list(container.demux())[8].pos
    data = path.read_bytes()
    path.write_bytes(data[: 3 * 188] + data[start:])  # after the tables of its streams
    assert numbers(read_frames(path)) == list(range(12, 30))


def test_a_broadcast_may_gain_sound_and_change_its_size(tmp_path):
    first = write_clip(tmp_path / "a.ts", shades(20), rate=1).read_bytes()
    second = write_clip(tmp_path / "a.ts", shades(3, (48, 64)), sound=1).read_bytes()
    (tmp_path / "a.ts").write_bytes(first + second)
    assert [len(frame.read()) for frame in read_frames(tmp_path / "a.ts")] == [64] * 20 + [48] * 3


@pytest.mark.parametrize("name", ["a.mp4", "fragments.mp4", "hevc.mov", "a.mkv", "a.avi", "a.flv"])
def test_a_cut_video_gives_its_intact_frames_and_then_an_error(tmp_path, name):
    path = write_clip(tmp_path / name, shades(20), g=8, **KINDS[name])
    with av.open(str(path)) as container:
        packet, data = list(container.demux())[12], path.read_bytes()
    between = [packet.pos] * (name in ("a.mp4", "a.mkv"))  # only these know that more should come
    for end in (packet.pos + packet.size // 2, *between):
        path.write_bytes(data[:end])
        seen = []
        with pytest.raises(InputError, match="damaged or breaks off"):
            for frame in read_frames(path):
                seen += numbers([frame])
        assert seen[:8] == list(range(8)) and len(seen) <= 13


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.MTS"])
def test_damage_ends_a_video_after_the_frames_before_it(tmp_path, name):
    path = write_clip(tmp_path / name, shades(30), g=5, sc_threshold=0, **KINDS[name])
    with av.open(str(path)) as container:
        packet, data = list(container.demux())[10], bytearray(path.read_bytes())
    start = packet.pos + packet.size // 2
    data[start : start + packet.size] = bytes(packet.size)
    path.write_bytes(data)
    seen = {}
    with pytest.raises(InputError, match=r"damaged or breaks off at [01]\."):
        for frame in read_frames(path):
            seen[round(10 * frame.time)] = numbers([frame])[0]
    assert list(seen) == list(seen.values()) == list(range(len(seen))) and 5 <= len(seen) <= 10


@pytest.mark.parametrize(
    "a, b, c, d, shown",
    [
        (0, 1, -1, 0, lambda x: np.rot90(x, -1)),  # as a phone held upright writes
        (0, -1, 1, 0, np.rot90),
        (-1, 0, 0, -1, lambda x: np.rot90(x, 2)),
        (-1, 0, 0, 1, np.fliplr),
    ],
)
def test_frames_are_turned_as_a_player_does(tmp_path, a, b, c, d, shown):
    path = write_clip(tmp_path / "a.mp4", shades(2))
    data = bytearray(path.read_bytes())
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = struct.pack(">5i", *(value << 16 for value in (a, b, 0, c, d)))
    plain = [frame.read() for frame in read_frames(path)]
    path.write_bytes(data)
    assert np.array_equal([frame.read() for frame in read_frames(path)], [*map(shown, plain)])


def test_a_title_in_another_encoding_does_no_harm(tmp_path):
    path = write_clip(tmp_path / "a.avi", shades(2), codec="mpeg4")
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"caf\xe9"))
    assert numbers(read_frames(path)) == [0, 1]


def test_wide_pixels_become_square(tmp_path):
    path = write_clip(tmp_path / "a.ts", shades(2), aspect=Fraction(4, 3))
    assert [frame.read().shape for frame in read_frames(path)] == [(64, 128, 3)] * 2


def test_documents_sound_and_playlists_are_no_videos(tmp_path):
    write_clip(tmp_path / "a.ts", shades(3))
    (tmp_path / "notes.txt").write_text("Taken on Monday.\n" * 99)
    (tmp_path / "list").write_text("ffconcat version 1.0\nfile a.ts\n")
    (tmp_path / "weights.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(999))
    (tmp_path / "a.wav").write_bytes(b"RIFF\x24\0\0\0WAVEfmt " + bytes(99))
    (tmp_path / "empty").touch()
    Image.fromarray(shades(1)[0]).save(tmp_path / "report.pdf")
    (tmp_path / "damaged.mp4").write_bytes(bytes(999))
    media = [path.name for path in sorted(tmp_path.iterdir()) if is_media(path)]
    assert media == ["a.ts", "damaged.mp4"]
    for name in ("notes.txt", "damaged.mp4", "list", "report.pdf"):
        with pytest.raises(InputError, match=f"cannot read .*{name}"):
            list(read_frames(tmp_path / name))


@pytest.mark.parametrize("times", [UNEVEN, [n / 119.947 for n in range(6)], [0]])
def test_what_is_written_is_h264_with_the_same_times_and_colours(tmp_path, times):
    frames = [np.full((31, 45, 3), (200, 30 * n, 40), np.uint8) for n in range(len(times))]
    write_video(tmp_path / "a.mp4", zip(times, files(frames), strict=True), times[-1] + 0.5)
    codec, written, pixels, length = played(tmp_path / "a.mp4")
    assert codec == "h264" and written == pytest.approx(times, abs=1e-5)
    assert length == pytest.approx(times[-1] + 0.5, abs=1e-3) and pixels[0].shape == (32, 46, 3)
    assert np.abs(np.int16(pixels)[:, :31, :45] - frames).max() < 6


@pytest.mark.parametrize("size, written", [((1, 1), (2, 2)), ((1, 20000), (2, 8192))])
def test_any_size_and_any_pause_can_be_written(tmp_path, size, written):
    pictures = files([np.zeros((*size, 3), np.uint8)] * 2)
    write_video(tmp_path / "a.mp4", zip([0, 50000], pictures, strict=True), 50001)
    _, times, pixels, length = played(tmp_path / "a.mp4")
    assert (times[-1], length, pixels[0].shape[:2]) == (50000, 50001, written)


def test_a_frame_of_another_size_is_fitted(tmp_path):
    frames = [np.full(size, 200, np.uint8) for size in ((32, 64, 3), (96, 96, 3))]
    write_video(tmp_path / "a.mp4", enumerate(files(frames)), 2)
    assert played(tmp_path / "a.mp4")[2][1][16, [4, 32, 60], 0] == pytest.approx([0, 200, 0], abs=6)


def test_a_failed_write_is_an_error_wherever_it_happens(tmp_path):
    pictures, path = list(enumerate(files(shades(8)))), tmp_path / "a.mp4"
    write_video(path, pictures, 8)
    size, limits = path.stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE)
    for limit in (10, size // 2, size - 100, size - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
        try:
            with pytest.raises(OSError, match=r"too large.*a\.mp4"):
                write_video(path, pictures, 8)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
