"""Input that is too large, or never ends, is refused before it costs memory."""

import json
import os
import struct
import sys
import tracemalloc
import zlib

import numpy as np
import pytest

from tests.commands.test_predict import film
from tests.support import networks
from tests.support.faults import run
from tfexport import BadInput
from tfexport.artifact.manifest import read_manifest
from tfexport.data.datasets import load_dataset
from tfexport.data.labels import yolo_labels
from tfexport.data.video import decoding

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs pipes, sparse files and memory limits")


def aliases(number_format):
    levels = [f"a{n + 1}: &a{n + 1} " + number_format.format(", ".join([f"*a{n}"] * 9)) for n in range(12)]
    return "\n".join(["a0: &a0 {x: y}", *levels, "names: *a12"])


def read_labels(path):
    return yolo_labels(path, 1, 10, 10)


@pytest.mark.parametrize(
    ("name", "content", "read", "message"),
    [
        ("d.yaml", aliases("[{}]"), load_dataset, "aliases"),
        ("d.yaml", aliases("{{<<: [{}]}}"), load_dataset, "aliases"),
        ("d.yaml", "names: &a [*a]", load_dataset, "recursion"),
        ("d.yaml", "- " * 5000, load_dataset, "recursion"),
        ("d.yaml", "val: .\nnc: 999999999", load_dataset, "from 1 to 100,000"),
        ("d.yaml", 2**30, load_dataset, "limit of 2 MB"),
        ("d.json", "[" * 200_000, load_dataset, "recursion"),
        ("d.json", 2**32, load_dataset, "limit of 2,048 MB"),
        ("m.json", 2**30, read_manifest, "limit of 64 MB"),
        ("a.txt", 2**30, read_labels, "limit of 32 MB"),
        ("a.txt", "0 .5 .5 .1 .1\n" * 100_001, read_labels, "100,000 lines"),
    ],
    ids=lambda it: str(it)[:12],
)
def test_oversized_files(tmp_path, name, content, read, message):
    with (tmp_path / name).open("w") as file:
        file.write(content) if isinstance(content, str) else file.truncate(content)
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match=message):
            read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_a_pipe_is_never_opened(cli, artifact, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("p.pt", "p.onnx", "p.yaml", "p.json", "in/p.jpg", "in/p.mp4"):
        os.mkfifo(tmp_path / name)
    for *arguments, count in [
        ("build", "p.pt", 1),
        ("inspect", "p.onnx", 1),
        ("export", "yolo11n", "--data", "p.yaml", 1),
        ("export", "yolo11n", "--data", "p.json", 1),
        ("predict", artifact.onnx, "in", 2),
    ]:
        result = cli(*arguments)
        assert (result.exit_code, result.stderr.count("is a pipe")) == (2, count)


def test_a_small_file_of_too_many_pixels(artifact, tmp_path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", 30_000, 30_000, 8, 2, 0, 0, 0)  # 2.7 GB, which OpenCV alone would allow
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(bytes(99))), chunk(b"IEND", b"")
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    code, errors = run(tmp_path, "predict", artifact.onnx, "a.png", fault="limit('DATA', 2**31)")
    assert (code, "a.png has too many pixels: the limit is 268,435,456" in errors) == (2, True)


def test_a_video_of_too_many_pixels(cli, artifact, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MOST_FRAME_PIXELS", 120 * 160 - 1)
    result = cli("predict", artifact.onnx, film(tmp_path / "a.avi", np.zeros((120, 160, 3), np.uint8), 2))
    assert (result.exit_code, "are 120x160, past the limit" in result.stderr) == (2, True)


@pytest.mark.parametrize("nc", [10**8, "3", None])
def test_a_model_yaml_with_an_impossible_nc(tmp_path, nc):
    (tmp_path / "m.yaml").write_text(json.dumps({**networks.TINY, "nc": nc}))
    with pytest.raises(BadInput, match=r"`nc` of m\.yaml"):
        networks.load(tmp_path / "m.yaml")
