"""Videos as people have them, and bad ones."""

import io
import os
import struct
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

from ninfer.media import MediaError

from .samples import corners, decoded, noise, numbered, numbers_of, opened, quarters, refusal, saved, video

av = pytest.importorskip("av")

QUIET_X265 = "log-level=none:pools=none:keyint=12"
KINDS = {
    "h264": {"g": "12"},
    "h264, open groups": {"x264-params": "keyint=12:open-gop=1:bframes=3:b-adapt=0:scenecut=0"},
    "h264, intra refresh": {"x264-params": "keyint=12:intra-refresh=1:scenecut=0"},
    "h264, fragmented": {"g": "12", "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "h264, matroska": {"g": "12", "format": "matroska"},
    "hevc, 10 bits, mov": {"format": "mov", "codec": "libx265", "pix_fmt": "yuv420p10le", "x265-params": QUIET_X265},
    "prores": {"format": "mov", "codec": "prores", "pix_fmt": "yuv422p10le"},
    "mjpeg": {"format": "mov", "codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "mpeg4": {"codec": "mpeg4", "bf": "2"},
    "vp8": {"format": "webm", "codec": "libvpx", "g": "12"},
    "vp9": {"format": "webm", "codec": "libvpx-vp9", "g": "12", "cpu-used": "8"},
    "vp9, live": {"format": "webm", "codec": "libvpx-vp9", "cpu-used": "8", "muxer": {"live": "1"}},
    "av1": {"format": "webm", "codec": "libsvtav1", "g": "12", "preset": "12"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_formats(library, kind):
    # 2.5 s gives five frames, at 0, 18.5, 37, 55.5 and 74 with halves to even; the last is repeated.
    media = opened(library, video(numbered(75), rate=30, **KINDS[kind]), "video")
    assert (media.grid, media.tokens) == ((3, 4, 8), 24)
    assert media.timestamps == pytest.approx((9 / 30, 46.5 / 30, 74 / 30), abs=1e-12)
    assert numbers_of(media.pixels().result()) == [0, 18, 37, 56, 74, 74]


@pytest.mark.parametrize(("count", "numbers"), [(1, [0, 0]), (2, [0, 1]), (3, [0, 1, 2, 2]), (7, [0, 2, 4, 6])])
def test_very_short_videos(library, count, numbers):
    assert numbers_of(decoded(library, video(numbered(count)), "video")) == numbers


def test_milliseconds_in_webm_do_not_make_a_rate_variable(library):
    data = video(numbered(61), rate=Fraction(30000, 1001), **KINDS["vp8"])
    assert opened(library, data, "video").timestamps == pytest.approx((10 * 1.001 / 30, 50 * 1.001 / 30), abs=1e-9)


@pytest.mark.parametrize("kind", ["h264", "vp8"])
def test_a_variable_rate_is_sampled_by_time(library, kind):
    times = [*range(0, 800, 20), 1700, 3450, 3500]  # a busy moment, and then a screen that hardly changes
    media = opened(library, video(numbered(43), rate=50, times=times, **KINDS[kind]), "video")
    assert media.timestamps == pytest.approx(np.array([0.5, 2.5, 4.5, 6]) * 3.5 / 6)
    assert numbers_of(media.pixels().result()) == [0, 29, 39, 40, 40, 40, 42, 42]


@pytest.mark.parametrize(("first", "numbers"), [(5000, [0, 6, 13, 19]), (-400, [4, 9, 14, 19])])
def test_time_starts_at_the_first_frame_shown(library, first, numbers):
    """Frames before zero are what an edit list has trimmed."""
    media = opened(library, video(numbered(20), times=range(first, first + 2000, 100)), "video")
    assert numbers_of(media.pixels().result()) == numbers
    assert media.timestamps[0] == pytest.approx((numbers[1] - numbers[0]) / 20)


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (270, False), (0, True)])
@pytest.mark.parametrize("format", ["mov", "matroska"])
def test_rotation(library, format, degrees, mirrored):
    picture = quarters(64, 128)
    data = video([picture] * 2, format, prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored))
    upright = np.rot90(picture, degrees // 90)[:, :: -1 if mirrored else 1]
    frame = decoded(library, data, "video")[0, 1]
    assert frame.shape == upright.shape
    assert np.abs(corners(frame) - corners(upright)).max() <= 4


def test_an_upright_phones_matrix(library):
    data = bytearray(video([quarters(64, 128)] * 2))
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, 0, 65536, 0, -65536, 0)  # (x, y) goes to (-y, x)
    clockwise = np.rot90(quarters(64, 128), -1)
    assert np.abs(corners(decoded(library, bytes(data), "video")[0, 0]) - corners(clockwise)).max() <= 4


def test_the_colour_matrix_is_the_files_own(library):
    def mark_as_bt709(stream):
        stream.codec_context.colorspace = 1

    # The encoder is given BT.601's red: Y 81, Cb 90, Cr 240. By BT.709 that has a green of 24.
    data = video([quarters(64, 128)] * 2, prepare=mark_as_bt709, qp="0")
    assert np.abs(corners(decoded(library, data, "video")[0, 0])[0, 0] - [255, 24, 0]).max() <= 2


def test_sound_is_ignored(library):
    def add_sound(stream):
        sound = stream.container.add_stream("pcm_s16le", rate=48000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 2_100_000), np.int16), "s16", "mono")
        frame.sample_rate, frame.pts = 48000, 0
        stream.container.mux(sound.encode(frame))

    assert numbers_of(decoded(library, video(numbered(4), "mov", prepare=add_sound), "video")) == [0, 1, 2, 3]


def test_only_what_the_chosen_frames_need_is_decoded_or_kept(library, monkeypatch):
    from ninfer.media import videos

    data, decode, count = video(numbered(240), rate=120, g="10", bf="0", sc_threshold="0"), videos._decode, [0]

    def counting(*args, **kwargs):
        for frame in decode(*args, **kwargs):
            count[0] += 1
            yield frame

    monkeypatch.setattr(videos, "_decode", counting)
    media = opened(library, data, "video")
    assert count == [1]
    tracemalloc.start()
    try:
        assert numbers_of(media.pixels().result()) == [0, 80, 159, 239]
        assert tracemalloc.get_traced_memory()[1] < 40 * 64 * 128 * 3
    finally:
        tracemalloc.stop()
    assert count == [1 + 1 + 1 + 10 + 10]


def test_budgets(library_with):
    data = video(numbered(16, 256, 512), rate=1, preset="ultrafast")
    assert opened(library_with(), data, "video").grid == (8, 16, 32)
    assert opened(library_with(video_tokens=256), data, "video").grid == (8, 8, 16)
    assert opened(library_with(image_tokens=8), data, "video").grid == (8, 4, 8)
    assert numbers_of(decoded(library_with(video_tokens=64), data, "video")) == [0, 5, 10, 15]


@pytest.mark.parametrize("kind", ["h264", "h264, fragmented", "vp8"])
def test_truncation_is_found_on_opening(library, kind):
    data = video([noise(64, 64, seed=seed) for seed in range(20)], **KINDS[kind])
    for size in (12, 100, len(data) // 2, len(data) * 9 // 10):
        assert "truncated" in refusal(library, data[:size], "video")


def test_damaged_frames_are_an_error(library):
    data = bytearray(video([noise(64, 64, seed=seed) for seed in range(20)]))
    data[len(data) // 2 : len(data) // 2 + 3000] = bytes(3000)
    with pytest.raises(MediaError, match="corrupt"):
        decoded(library, bytes(data), "video")


@pytest.mark.parametrize("kind", ["h264", "vp8"])
def test_damage_gives_pixels_or_a_media_error(library_with, kind, monkeypatch):
    monkeypatch.setattr("ninfer.media.containers._try_demuxing", lambda *_: None)  # a hundred processes are slow
    library, random = library_with(video_tokens=64), np.random.default_rng(0)
    good, refused = np.frombuffer(video(numbered(8), **KINDS[kind]), np.uint8), 0
    for _ in range(100):
        data = good.copy()
        data[random.integers(0, len(data), 4)] = random.integers(0, 256, 4)
        try:
            assert decoded(library, data.tobytes(), "video").size <= 64 * 2048 * 3
        except MediaError:
            refused += 1
    assert refused


def test_what_is_no_usable_video(library):
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        sound = container.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux(sound.encode(frame))
    assert "no video track" in refusal(library, file.getvalue(), "video")
    assert "its type is PNG, and a video must be MP4" in refusal(library, saved(quarters()), "video")
    assert "its codec, ffv1, is not" in refusal(library, video(numbered(2), "matroska", "ffv1"), "video")
    assert "aspect ratio" in refusal(library, video(numbered(2, 2, 1024)), "video")


def with_size(data, width, height):
    data = bytearray(data)
    struct.pack_into(">HH", data, data.rindex(b"avc1") + 28, width, height)
    return bytes(data)


def test_bombs(library, monkeypatch):
    good = video(numbered(20))
    assert "its frames have 16000x16000 pixels" in refusal(library, with_size(good, 16000, 16000), "video")
    monkeypatch.setattr("ninfer.media.videos.MAX_DECODED_PIXELS", 10 * 64 * 128)
    assert "too long to decode: 20 frames of 128x64" in refusal(library, good, "video")


def test_an_index_bomb_goes_off_in_another_process(library, monkeypatch):
    data = bytearray(video(numbered(20)))
    struct.pack_into(">II", data, data.rindex(b"stsz") + 8, 1, 20_000_000)
    struct.pack_into(">I", data, data.rindex(b"stsc") + 16, 20_000_000)
    struct.pack_into(">I", data, data.rindex(b"stts") + 12, 20_000_000)
    monkeypatch.setattr(av, "open", lambda *_, **__: pytest.fail("opened here"))
    assert "media_budget_exceeded: its index of frames needs more" in refusal(library, bytes(data), "video")


def test_frames_larger_than_the_container_admits_are_refused(library):
    data = with_size(video(numbered(1, 2048, 2048), preset="ultrafast"), 64, 64)
    assert "invalid_media" in refusal(library, data, "video")


def test_decoding_has_a_deadline(library_with):
    assert "decoding it took more than 0 s" in refusal(library_with(decode_seconds=0), video(numbered(2)), "video")


@pytest.fixture
def bait(tmp_path):
    """A good video, and a function that says whether anything has read it."""
    (path := tmp_path / "bait.mp4").write_bytes(video(numbered(4)))

    def was_read():
        return path.stat().st_atime > 1

    os.utime(path, (1, 1))
    return path, was_read


@pytest.mark.parametrize(
    "playlist",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile {}\n",
        '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><BaseURL>{}</BaseURL></MPD>',
    ],
    ids=["hls", "concat", "dash"],
)
def test_playlists_open_nothing(library, web, bait, playlist):
    path, was_read = bait
    for target in (path, f"http://127.0.0.1:{web.server_port}/bait.mp4"):
        text = playlist.format(target).encode()
        assert "its type is unknown" in refusal(library, text, "video")
        assert "invalid_media" in refusal(library, b"\0\0\0\x08free" + text, "video")
    assert not web.requests and not was_read()


def with_external_data(data, path):
    """Replaces the data reference by a QuickTime alias."""
    name = str(path).encode()
    name += bytes(len(name) % 2)
    alias = bytes(10) + bytes(28) + bytes(12) + bytes(64) + bytes(16) + struct.pack(">hh", -1, -1) + bytes(16)
    alias += struct.pack(">HH", 2, len(name)) + name + b"\xff\xff\0\0"
    entry = struct.pack(">I4sI", 12 + len(alias), b"alis", 0) + alias
    data, at = bytearray(data), data.rindex(b"dref") + 12
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        size_at = data.rindex(parent) - 4
        struct.pack_into(">I", data, size_at, struct.unpack_from(">I", data, size_at)[0] + len(alias))
    return bytes(data[:at] + entry + data[at + 12 :])


def test_an_external_data_reference_opens_nothing(library, bait, monkeypatch):
    from ninfer.media import videos

    path, was_read = bait
    data = with_external_data(video(numbered(4)), path)
    assert "refers to other files" in refusal(library, data, "video")
    monkeypatch.setitem(videos._DEMUXERS, "MP4", ("mov", lambda *_: None))  # as if the check were fooled
    assert "no frame can be decoded" in refusal(library, data, "video")
    assert not was_read()

    # The file is a true test: FFmpeg follows it when it is allowed to.
    with av.open(io.BytesIO(data), container_options={"enable_drefs": "1", "use_absolute_path": "1"}) as container:
        assert len(list(container.decode())) == 4
