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
from tfexport import BadInput
from tfexport.data import cameras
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


def test_the_newest_frame_wins_and_cameras_take_turns(web):
    with tfexport.stream(TINY, [f"{web.url}/live/{it}" for it in (9998, 9999)]) as results:
        until(results, lambda seen: len({it.source for it in seen}) == 2)
        seen = [(it, time.time() - it.time, time.sleep(0.3)) for it in itertools.islice(results, 8)][4:]
    assert min(age for _, age, _ in seen) < 0.2  # detected ahead, each would be 0.3 s old or more
    assert len({it.source for it, *_ in seen}) == 2 and all(it.dropped > 3 for it, *_ in seen)
    assert seen[-1][0].frame + 1 in [it.frames + it.dropped for it in results.cameras]


def test_a_video_with_no_size_is_live_unless_it_has_a_length(web, clip, photo):
    for name in ("a.mkv", "a.ts"):
        write_video(clip.with_name(name), [photo] * 20)
    assert [it.frame for it in tfexport.stream(TINY, f"{web.url}/unsized/a.mkv")] == [*range(20)]
    with tfexport.stream(TINY, f"{web.url}/unsized/a.ts") as results:
        until(results, lambda _: results.cameras[0].reconnections)


def test_a_live_playlist_is_paced(web, clip, photo):
    write_video(clip.with_name("part.ts"), [photo] * 50)
    clip.with_name("live.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\npart.ts\n")
    first, *_, last = tfexport.stream(TINY, f"{web.url}/live.m3u8", max_frames=10)
    assert last.time - first.time == pytest.approx((last.frame - first.frame) / 25, abs=0.2) and last.frame < 30


def test_an_image_at_an_address_follows_the_rules_for_files(web, clip, photo, tmp_path):
    cv2.imwrite(str(clip.with_name("thermal.png")), photo.astype(np.uint16) + 28000)
    url = f"{web.url}/thermal.png?signature=1"
    assert "white level" in tfexport.predict(TINY, url, out=tmp_path).unreadable[0].cause
    (result,) = tfexport.stream(TINY, url, pixel_range=(28000, 28255))
    np.testing.assert_array_equal(result.image, photo)


def test_append_keeps_what_a_camera_showed(web, tmp_path):
    for token in "ABB":
        tfexport.predict(
            TINY, f"{web.url}/live/99/?token={token}", max_frames=2, out=tmp_path, append=True, labels=True
        )
    assert len((tmp_path / "detections.jsonl").read_text().splitlines()) == 6
    assert len(list(tmp_path.glob("*.mp4"))) == len(list(tmp_path.glob("labels/*"))) == 3


def test_ctrl_c_before_the_files_are_finished_is_an_interruption(web, clip, tmp_path):
    def press(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tfexport.predict(TINY, [f"{web.url}/live/9999", clip], out=tmp_path, progress=press)


def test_a_live_stream_that_ends_is_reconnected_and_a_file_is_not(web, clip, photo):
    cv2.imwrite(str(clip.with_name("a.png")), photo)
    files = [f"{web.url}/clip.mp4", f"{web.url}/a.png", str(clip)]
    with tfexport.stream(TINY, [*files, f"{web.url}/live/8"]) as results:
        seen = until(results, lambda seen: Counter(it.source in files for it in seen)[True] == 101)
        seen += until(results, lambda _: results.cameras[0].reconnections > 1)
    assert [[it.frame for it in seen if it.source == name] for name in files] == [[*range(50)], [0], [*range(50)]]
    assert (results.unreadable, len(results.cameras)) == ([], 1)
    assert sum(1 for _ in tfexport.stream(TINY, files[0])) == 50


def test_a_silent_camera_holds_up_neither_the_others_nor_the_end(web, tmp_path, monkeypatch):
    start = time.monotonic()
    run = tfexport.predict(TINY, [f"{web.url}/silent", f"{web.url}/live/9999"], max_frames=10, out=tmp_path)
    assert run.frames == 10 and time.monotonic() - start < 10
    assert [it.frames for it in run.cameras] == [0, 10]
    monkeypatch.setattr(cameras, "_AWAY_SECONDS", 0.3)
    with tfexport.stream(TINY, [f"{web.url}/silent", f"{web.url}/live/9999"]) as results:
        until(results, lambda seen: len(seen) > 20)
    assert f"{web.url}/silent gives no frames" in results.unreadable[0].cause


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
@given(
    st.text("aZ09/#?@:%&=!$ é", max_size=8),
    st.sampled_from(["cam", "cam.local:554", "10.0.0.2:554", "[::1]:8554"]),
    st.sampled_from(["", "&mail=me@example.org", "&pwd=my@ Pw"]),
)
def test_a_password_goes_whole_to_its_host_or_nowhere_and_is_never_shown(head, host, query):
    try:
        address = Address.parse(f"RTSP://admin:{head}Pw@{host}/live?channel=2{query}")
    except BadInput as error:
        assert "Pw" not in str(error) and ("@" in query or set(head) & set("/#?"))
        return
    assert str(address).startswith(f"rtsp://{host}/live?channel=2") and "Pw" not in repr(address) + address.stem
    account, _, place = address.url.removeprefix("rtsp://").partition("@")
    assert place.startswith(host) and not set(account) & set("/#? ")
    assert unquote(account) == unquote(f"admin:{head}Pw")
