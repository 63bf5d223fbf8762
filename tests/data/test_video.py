import json
import struct
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import tfexport
from tests.support.paths import STORED
from tests.support.videos import write_video
from tfexport import BadInput
from tfexport.artifact.contract import Preprocessing
from tfexport.core.images import read_image
from tfexport.core.options import Size
from tfexport.data.frames import Input, Reading
from tfexport.data.reading import read_frames
from tfexport.data.video import decoding
from tfexport.data.video.encoding import VideoFile
from tfexport.runtime.letterbox import Preprocessor
from tfexport.runtime.planes import Planes, as_pixels

TINY = STORED / "artifacts" / "tiny-64x96-fp16.onnx"


@pytest.fixture(scope="module")
def pictures(photographs):
    photo = cv2.GaussianBlur(cv2.resize(photographs[0], (320, 240), interpolation=cv2.INTER_AREA), (0, 0), 1)
    return [np.roll(photo, 4 * index, axis=1) for index in range(75)]


def read(path, **reading):
    errors = []
    frames = list(read_frames([Input(path, Path(path.stem))], Reading(**reading), errors.append))
    return frames, [it.cause for it in errors]


def apart(one, other):
    return np.abs(np.asarray(one, int) - other).mean()


def letterboxed(picture):
    Preprocessor(pixels := np.empty((64, 96, 3), np.uint8), Preprocessing()).draw(picture)
    return pixels


def rotated(path):
    """As a phone marks an upright video: a quarter turn clockwise in the track's matrix."""
    data = bytearray(path.read_bytes())
    at = data.index(b"tkhd") + 44
    data[at : at + 20] = struct.pack(">5i", 0, 1 << 16, 0, -1 << 16, 0)
    path.write_bytes(data)


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("tags", [{}, {"colorspace": 1}, {"colorspace": 1, "color_range": 2}], ids=str)
def test_planes_give_the_pixels_of_the_full_path(pictures, tmp_path, tags, turned):
    pictures = [pictures[0] // 3 + np.array([10, 20, 160], np.uint8)]  # colour spaces differ in strong colours
    path = write_video(tmp_path / "a.mp4", pictures, tags=tags, crf="10")
    if turned:
        rotated(path)
    whole, planes = (read(path, network=it)[0][0].picture for it in (None, Size(64, 96)))
    assert isinstance(planes, Planes)
    assert apart(whole, np.rot90(pictures[0], -turned)) < 3.5
    assert apart(planes.bgr(), whole) < 1.5
    assert apart(letterboxed(planes), letterboxed(whole)) < 1.5


@pytest.mark.parametrize(("size", "codec"), [((240, 320), "libx264"), ((61, 95), "ffv1"), ((239, 319), "ffv1")])
def test_the_annotated_video_is_h264_with_the_sources_times(pictures, tmp_path, size, codec):
    stamps, frames = [0, 1, 2, 10, 11, 30], [cv2.resize(it, size[::-1]) for it in pictures[:6]]
    path = write_video(tmp_path / "a.mkv", frames, codec=codec, stamps=stamps)
    run = tfexport.predict(TINY, path, out=tmp_path / "out", keep_results=True, conf=0.01, max_det=3)
    assert (run.unreadable, run.decoders, run.encoders) == (
        [],
        [f"{codec.replace('libx', 'h')} on the CPU"],
        ["libx264"],
    )
    assert [it["time"] for it in run.results] == pytest.approx([it / 25 for it in stamps])
    with av.open(tmp_path / "out" / "a.mp4") as container:
        written = list(container.decode(video=0))
        assert (container.streams.video[0].codec_context.name, written[0].format.name) == ("h264", "yuv420p")
    assert [it.time for it in written] == pytest.approx([it / 25 for it in stamps])
    with tfexport.stream(TINY, path, conf=0.01, max_det=3) as results:
        first = next(results)
    drawn = (first.plot() != first.image).any(axis=2)
    picture = written[0].to_ndarray(format="bgr24")[: size[0], : size[1]]
    assert apart(picture[drawn], first.plot()[drawn]) < apart(picture[drawn], first.image[drawn]) / 2
    assert apart(picture[~drawn], first.image[~drawn]) < 12


@pytest.mark.parametrize(
    ("name", "settings", "count"),
    [
        ("trimmed.mp4", {"stamps": range(-50, 25)}, 25),  # an edit list hides what comes before 0
        ("dropped.avi", {"codec": "mpeg4", "stamps": range(0, 225, 3)}, 75),
        ("reordered.avi", {}, 75),
        ("late.mkv", {"stamps": range(500, 575)}, 75),
        ("a.MTS", {}, 75),
        ("a.flv", {}, 75),
        ("a.3gp", {}, 75),
        ("a.h264", {}, 75),
        ("a.gif", {"codec": "gif", "tags": {"pix_fmt": "rgb8"}}, 75),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_sound_videos_are_read_whole(pictures, tmp_path, name, settings, count):
    write_video(tmp_path / name, [it[:96, :128] for it in pictures], **settings)
    with tfexport.stream(TINY, tmp_path) as results:
        times = [it.time for it in results]
    assert times == pytest.approx(np.arange(count) * (0.12 if "dropped" in name else 0.04), abs=1e-3)


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.mp4", "index-first.mp4", "a.flv"])
def test_a_video_that_was_cut_is_named(pictures, tmp_path, name):
    path = write_video(tmp_path / name, pictures, muxing={"movflags": "faststart"} if "first" in name else {}, g="5")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames, errors = read(path)
    assert len(errors) == 1 and f"{name} is damaged" in errors[0]
    assert bool(frames) == (name != "a.mp4")


def test_errors_in_the_middle_are_named_and_the_rest_is_read(pictures, tmp_path):
    path = write_video(tmp_path / "a.mp4", pictures, g="5")
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 3000] = bytes(range(250)) * 12
    path.write_bytes(data)
    frames, errors = read(path)
    assert len(frames) > 60 and "with errors in" in errors[0]
    with pytest.raises(BadInput, match="is damaged"):
        list(tfexport.stream(TINY, path))


@pytest.mark.parametrize(("error", "where"), [(0, "NVDEC"), (1, "the CPU"), (None, "the CPU")])
def test_nvdec_is_used_only_if_it_gives_the_cpus_picture(pictures, tmp_path, monkeypatch, error, where):
    """The stand-in is FFmpeg's own decoder, with frames as PyAV 17 downloads them: NV12, with no colour space."""

    def stand_in(codec, gpu):
        if error is None:
            return av.CodecContext.create(codec, "r", hwaccel=decoding.HWAccel("cuda", 99, False))

        def downloaded(frame):
            array = frame.reformat(format="nv12").to_ndarray()
            (bare := av.VideoFrame.from_ndarray(array + np.uint8(error), "nv12")).pts = frame.pts
            return bare

        def decode(packet):
            if not real.is_open:
                real.extradata = decoder.extradata
            return list(map(downloaded, real.decode(packet)))

        real, decoder = av.CodecContext.create(codec, "r"), SimpleNamespace(decode=decode)
        return decoder

    monkeypatch.setattr(decoding, "nvdec", create_autospec(decoding.nvdec, side_effect=stand_in))
    path = write_video(tmp_path / "a.mp4", pictures[:12], tags={"colorspace": 1})
    for network in (None, Size(64, 96)):
        frames, errors = read(path, gpu=0, network=network, decoders=(decoders := set()))
        assert (decoders, errors) == ({f"h264 on {where}"}, [])
        for ours, plain in zip(frames, read(path, network=network)[0], strict=True):
            assert ours.time == plain.time and apart(as_pixels(ours.picture), as_pixels(plain.picture)) < 2


def test_without_nvenc_the_cpu_encodes(pictures, tmp_path):
    (frame,), _ = read(write_video(tmp_path / "a.mp4", pictures[:1]))
    video = VideoFile(tmp_path / "b.mp4", frame, gpu=99)
    video.write(frame)
    video.close()
    assert video.encoder == "libx264"
    assert apart(read(video.path)[0][0].picture, frame.picture) < 6


@pytest.mark.parametrize(("orientation", "subsampling"), [(1, 0), (3, 1), (6, 2), (8, 2), (5, 2)])
def test_a_large_jpeg_is_upright_and_as_opencv_reads_it(photographs, tmp_path, orientation, subsampling):
    (exif := Image.Exif())[0x0112] = orientation
    image = Image.fromarray(photographs[0][:-1, :-1, ::-1])
    image.save(path := tmp_path / "a.jpg", exif=exif, quality=98, subsampling=subsampling)
    picture = read(path, network=Size(64, 96))[0][0].picture
    assert isinstance(picture, Planes) == (orientation != 5)
    assert apart(as_pixels(picture), read_image(path)) < 1
    assert apart(letterboxed(picture), letterboxed(read_image(path))) < 1
    reduced = read(path, network=Size(192, 192), reduce_jpeg=True)[0][0].picture
    assert np.array_equal(as_pixels(reduced), read_image(path)) and reduced.shape == picture.shape
    assert (0 < apart(letterboxed(reduced), letterboxed(picture)) < 15) == (orientation != 5)
    path.write_bytes(path.read_bytes()[:-50_000])
    for reduce_jpeg in (False, True):
        assert "damaged" in read(path, network=Size(64, 96), reduce_jpeg=reduce_jpeg)[1][0]


def test_picking_from_1080p_gives_the_pixels_of_resizing_afterwards():
    random = np.random.default_rng(0)
    y, (u, v) = (
        random.integers(256, size=(108, 192), dtype=np.uint8),
        random.integers(256, size=(2, 54, 96), dtype=np.uint8),
    )
    Planes(y, u, v).resize_into(small := np.empty((36, 64, 3), np.uint8), cv2.INTER_NEAREST_EXACT)
    np.testing.assert_array_equal(small, cv2.resize(Planes(y, u, v).bgr(), (64, 36)))


def test_exact_pixels_are_those_of_opencv(cli, pictures, tmp_path):
    path = write_video(tmp_path / "a.mp4", pictures[:1])
    printed = json.loads(cli("predict", TINY, path, "--exact-pixels", "--conf", 0.01, "--json").stdout)
    with tfexport.Detector(TINY) as detector:
        expected = detector(cv2.VideoCapture(str(path)).read()[1], conf=0.01).as_dicts()
    assert expected and printed["results"][0]["detections"] == expected


@pytest.mark.parametrize("name", ["a.avif", "a.heic", "a.HEIF", "a.mpo"])
def test_phones_pictures_are_read_upright(pictures, tmp_path, name):
    pytest.importorskip("pillow_heif").register_heif_opener()
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(pictures[0])[..., ::-1]).save(tmp_path / name, exif=exif.tobytes(), quality=90)
    (result,) = tfexport.stream(TINY, tmp_path)
    assert apart(result.image, pictures[0]) < 4


def test_sensor_data_in_an_avif_needs_its_range(pictures, tmp_path):
    data = pictures[0][..., 0].astype(np.uint16) // 3 + 1000
    cv2.imwrite(str(path := tmp_path / "a.avif"), data, [cv2.IMWRITE_AVIF_DEPTH, 12, cv2.IMWRITE_AVIF_QUALITY, 100])
    assert "white level" in read(path)[1][0]
    assert apart(read(path, pixel_range=(1000, 1085))[0][0].picture[..., 0], pictures[0][..., 0]) < 3


def test_wide_pixels_stay_wide(pictures, tmp_path):
    path = write_video(tmp_path / "a.mp4", pictures[:2], tags={"sample_aspect_ratio": Fraction(4, 3)})
    tfexport.predict(TINY, path, out=tmp_path / "out")
    with av.open(tmp_path / "out" / "a.mp4") as container:
        assert float(container.streams.video[0].sample_aspect_ratio) == pytest.approx(4 / 3)
