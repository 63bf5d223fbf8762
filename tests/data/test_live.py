import contextlib
import itertools
import json
import subprocess
import sys
import threading
import time
from collections import Counter
from urllib.parse import unquote

import av
import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfexport
from tests.support import videos
from tests.support.paths import STORED
from tests.support.videos import PASSWORD, USER, http_server, publishing, write_video
from tfexport.data.addresses import Address
from tfexport.data.video import network
from tfexport.runtime.batching import Batcher
from tfexport.runtime.workers import Worker

TINY = STORED / "artifacts" / "tiny-64x96-fp16.onnx"


@pytest.fixture(scope="module")
def photo(photographs):
    return cv2.resize(photographs[0], (320, 240))


@pytest.fixture(scope="module")
def clip(photo, tmp_path_factory):
    frames = (np.roll(photo, 5 * index, axis=1) for index in range(50))
    return write_video(tmp_path_factory.mktemp("served") / "clip.mp4", frames, bf="0", g="5", crf="5")


@pytest.fixture
def web(clip, photo):
    with http_server(clip.parent, photo) as server:
        yield server


@pytest.fixture(scope="module")
def rtsp(clip):
    """For a name: its address with the password, the name that is shown, and a context in which it is on air."""
    if not videos.MEDIAMTX.exists():
        pytest.skip("needs the RTSP server that `make mediamtx` installs")
    with videos.rtsp_server() as host:
        yield lambda name: (
            f"rtsp://{USER}:{PASSWORD}@{host}/{name}",
            shown := f"rtsp://{host}/{name}",
            publishing(clip, shown),
        )


def until(results, done, seconds=30):
    seen, end = [], time.monotonic() + seconds
    for result in results:
        seen.append(result)
        if done(seen):
            return seen
        assert time.monotonic() < end
    raise AssertionError("the stream ended")


def test_cameras_fill_a_batch_and_no_password_is_written(cli, batched, rtsp, tmp_path, monkeypatch):
    urls, names, on_air = zip(*map(rtsp, "abc"), strict=True)
    sizes, detect = [], Worker.detect
    monkeypatch.setattr(Worker, "detect", lambda self, it: sizes.append(len(self.batch.transforms)) or detect(self, it))
    (tmp_path / "cameras.txt").write_text("\r\n".join(urls[1:]))
    with on_air[0], on_air[1], on_air[2]:
        began = time.time()
        result = cli("predict", batched.onnx, urls[0], "cameras.txt", "--max-frames", 90, "--out", "out", "--json")
    printed = json.loads(result.stdout)
    assert (result.exit_code, len(printed["results"]), printed["decoders"]) == (0, 90, ["h264 on the CPU"])
    assert np.mean(sizes) > 1.5
    assert [it["source"] for it in printed["cameras"]] == list(names)
    for camera, video in zip(printed["cameras"], sorted((tmp_path / "out").glob("*.mp4")), strict=True):
        lines = [it for it in printed["results"] if it["source"] == camera["source"]]
        assert (np.diff([-1] + [it["frame"] for it in lines]) - 1).tolist() == [it["dropped"] for it in lines]
        assert (len(lines), sum(it["dropped"] for it in lines)) == (camera["frames"], camera["dropped"])
        assert began <= lines[0]["time"] <= lines[-1]["time"] <= time.time()
        with av.open(video) as container:
            assert len(list(container.decode(video=0))) == len(lines)
    files = [it for it in (tmp_path / "out").rglob("*") if it.is_file()]
    assert not any(
        b"s3cr" in it for it in [result.output.encode(), *map(bytes, files), *(f.read_bytes() for f in files)]
    )


def test_a_camera_that_dies_comes_back_and_stalls_nobody(rtsp):
    (steady, steady_name, on_air), (flaky, flaky_name, first_life) = rtsp("steady"), rtsp("flaky")
    with on_air, contextlib.ExitStack() as life:
        life.enter_context(first_life)
        with tfexport.stream(TINY, [steady, flaky]) as results:
            before = until(results, lambda seen: len({it.source for it in seen}) == 2)
            life.close()
            until(results, lambda _: results.cameras[1].fault)
            assert {it.source for it in itertools.islice(results, 10)} == {steady_name}
            life.enter_context(rtsp("flaky")[2])
            after = until(results, lambda seen: seen[-1].source == flaky_name)
    assert after[-1].frame > max(it.frame for it in before if it.source == flaky_name)
    assert (results.unreadable, [it.reconnections for it in results.cameras]) == ([], [0, 1])


def test_a_wrong_password_is_named_and_not_shown(cli, rtsp):
    url, name, on_air = rtsp("locked")
    with on_air:
        result = cli("predict", TINY, url.replace("s3cr", "wr0ng/"), "--json")
    assert result.exit_code == 2 and f"{name} cannot be opened" in result.stderr and "password" in result.stderr
    assert "wr0ng" not in result.output + cli("predict", url.replace("s3cr", "wr0ng"), "a.jpg").output


def test_the_newest_frame_wins(web):
    with tfexport.stream(TINY, f"{web.url}/live/9999") as results:
        for result in itertools.islice(results, 5):
            age = time.time() - result.time
            time.sleep(0.3)
    assert age < 0.6 and result.dropped > 3  # in a queue, it would be over a second old
    assert results.cameras[0].frames + results.cameras[0].dropped == result.frame + 1


def test_a_live_stream_that_ends_is_reconnected_and_a_file_is_not(web, clip, photo):
    cv2.imwrite(str(clip.with_name("a.png")), photo)
    files = [f"{web.url}/clip.mp4", f"{web.url}/a.png", str(clip)]
    with tfexport.stream(TINY, [*files, f"{web.url}/live/8"]) as results:
        seen = until(results, lambda seen: Counter(it.source in files for it in seen)[True] == 101)
        seen += until(results, lambda _: results.cameras[0].reconnections > 1)
    assert [[it.frame for it in seen if it.source == name] for name in files] == [[*range(50)], [0], [*range(50)]]
    assert (results.unreadable, len(results.cameras)) == ([], 1)
    assert sum(1 for _ in tfexport.stream(TINY, files[0])) == 50


def test_a_silent_camera_holds_up_neither_the_others_nor_the_end(web, tmp_path):
    start = time.monotonic()
    run = tfexport.predict(TINY, [f"{web.url}/silent", f"{web.url}/live/9999"], max_frames=10, out=tmp_path)
    assert run.frames == 10 and time.monotonic() - start < 10
    assert [it.frames for it in run.cameras] == [0, 10]


def test_addresses_that_never_answer_end_the_run(cli, web, monkeypatch):
    monkeypatch.setattr(network, "_OPEN_SECONDS", 0.3)
    closed = f"rtsp://a:hidden@127.0.0.1:{videos.free_port()}/1"
    result = cli("predict", TINY, f"{web.url}/none.mp4?token=hidden", closed, f"{web.url}/silent")
    assert result.exit_code == 2 and "hidden" not in result.output
    assert all(it in result.stderr for it in ("404", "refused", "does not answer"))


def test_a_program_that_never_closes_its_stream_ends(web):
    program = "import sys, tfexport; results = tfexport.stream(*sys.argv[1:]); print(next(results).source)"
    done = subprocess.run(
        [sys.executable, "-c", program, TINY, f"{web.url}/live/9999"], capture_output=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_decoding_that_falls_behind_skips_to_a_key_frame(clip, monkeypatch):
    monkeypatch.setattr(network, "_BEHIND_SECONDS", -1)
    with av.open(clip) as container:
        backlog = network._Backlog(container, container.streams.video[0], threading.Event())
        backlog._thread.join()
        taken = list(iter(backlog.take, None))
    assert (taken[0][0].is_keyframe, [skipped for *_, skipped in taken]) == (True, [45, 0, 0, 0, 0])


def test_a_batch_waits_for_its_deadline_and_a_sender_for_its_release():
    runs, ran = [], threading.Semaphore(0)
    batcher = Batcher(lambda batch: runs.append(batch) or ran.release(), 2)
    for item, sender in (("old", "a"), ("new", "a"), ("other", "b")):
        batcher.add(None, item, sender, wait=60)
    assert ran.acquire(timeout=10)
    batcher.add(None, "held", "a")
    batcher.add(None, "alone", "c", wait=0.05)
    assert ran.acquire(timeout=10) and runs == [["new", "other"], ["alone"]]
    batcher.release(["a"])
    assert ran.acquire(timeout=10) and runs[2:] == [["held"]]
    batcher.close()


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("aZ09/#?@:%&=!$ é", max_size=12), st.sampled_from(["cam", "10.0.0.2:554", "[::1]:8554"]))
def test_any_password_is_sent_whole_and_never_shown(tail, host):
    address = Address.parse(f"RTSP://admin:Pw{tail}@{host}/live?channel=2&password=Pw")
    assert str(address) == f"rtsp://{host}/live?channel=2&password=***"
    assert "Pw" not in repr(address) + address.stem
    account, _, place = address.url.removeprefix("rtsp://").partition("@")
    assert place.startswith(host) and not set(account) & set("/#? ")
    assert unquote(account) == unquote(f"admin:Pw{tail}")
