"""CPU time for each frame, from files and cameras to results, beside Ultralytics. The network is replayed.

tfexport writes detections.jsonl in every job, and the peer only what `save=True` does.
"""

import contextlib
import functools
import itertools
import multiprocessing
import sys
import time
from pathlib import Path
from urllib.parse import quote

import av
import cv2
import numpy as np
import psutil
import replay
from common import ROOT, Targets, parser, scratch
from host import THRESHOLDS
from walls import panning, twelve_megapixels

import tfexport
import tfexport.models.yolo
from tfexport.core.images import find_files, stock_photographs
from tfexport.data.datasets import load_dataset

sys.path.insert(0, str(ROOT))
from tests.support import videos

CAMERAS, RATE = 8, 25
PEER = {"device": "cpu", "rect": False, "stream": True, **THRESHOLDS}


def decode(source):
    """What any tool must do."""
    if source.is_dir():
        return sum(cv2.imread(str(it)) is not None for it in find_files(source))
    with av.open(source) as container:
        return sum(1 for _ in container.decode(video=0))


def file_rows(targets, model, watch, detector, jobs, folder):
    for name, source, options, target in jobs:
        draw = options.get("draw", False)

        def peer(source=source, draw=draw):
            return sum(1 for _ in model.predict(str(source), save=draw, project=folder, exist_ok=True, **PEER))

        def ours(source=source, options=options):
            return tfexport.predict(detector, source, out=folder / "ours", **{"draw": False, **options}).frames

        racing = (peer, ours) if options else (peer, ours, functools.partial(decode, source))
        times = np.median([[watch.milliseconds(job) for job in racing] for _ in range(5)], axis=0)
        targets.times_less(name, *times[:2], "ms", target)
        if not options:
            targets.row("... decoding alone", "", f"{times[2]:.3g} ms", "", "", True)
        if draw:
            sizes = (next((folder / it).glob(f"{source.stem}.*")).stat().st_size for it in ("predict", "ours"))
            targets.times_less("... its size, in sources", *(it / source.stat().st_size for it in sizes), "", None)


def publish(video, host, on_air):
    with contextlib.ExitStack() as cameras:
        for index in range(CAMERAS):
            cameras.enter_context(videos.publishing(video, f"rtsp://{host}/{index}"))
            time.sleep(1 / RATE / CAMERAS)  # cameras are not in step
        on_air.set()
        time.sleep(1e6)


def camera_rows(targets, model, watch, detector, video, minutes, folder):
    def watched(results, seconds):
        """Milliseconds for each frame, and frames a second, once every camera has settled."""
        for length in (5, seconds):
            end, cpu, frames = time.monotonic() + length, watch.now(), 0
            while time.monotonic() < end:
                frames += next(results) is not None
        return (watch.now() - cpu) * 1e3 / frames, frames / seconds

    with videos.rtsp_server() as host:
        context = multiprocessing.get_context("spawn")
        (
            publisher := context.Process(target=publish, args=(video, host, on_air := context.Event()), daemon=True)
        ).start()
        on_air.wait()
        urls = [f"rtsp://{videos.USER}:{quote(videos.PASSWORD)}@{host}/{index}" for index in range(CAMERAS)]
        (listing := folder / "cameras.streams").write_text("\n".join(urls))
        peer = watched(model.predict(str(listing), **PEER), 30)
        model.predictor.dataset.close()
        with tfexport.stream(detector, listing) as results:
            ours = watched(results, 30)
            targets.times_less("Eight 720p RTSP cameras", peer[0], ours[0], "ms", 2)
            targets.row(f"... frames a second, of {CAMERAS * RATE}", f"{peer[1]:.0f}", f"{ours[1]:.0f}", "", "", True)
            soak_rows(targets, results, minutes)
        publisher.kill()


def soak_rows(targets, results, minutes):
    """Lag is how far a frame's result trails its camera's clock, beyond the least that the camera ever had."""
    lags, resident = np.full((int(minutes * 60 * RATE * CAMERAS), 2), np.nan), []
    names = [it.source for it in results.cameras]
    for index, result in enumerate(itertools.islice(results, len(lags))):
        lags[index] = names.index(result.source), time.time() - result.frame / RATE
        if index in (len(lags) // 10, len(lags) - 1):
            resident.append(psutil.Process().memory_info().rss / 1e6)
    least = np.array([lags[lags[:, 0] == it, 1].min() for it in range(CAMERAS)])
    first, *_, last = (np.median(it) * 1e3 for it in np.array_split(lags[:, 1] - least[lags[:, 0].astype(int)], 10))
    growth, dropped = resident[1] - resident[0], sum(it.dropped for it in results.cameras)
    targets.row(f"... memory growth in {minutes:g} minutes", "", f"{growth:.1f} MB", "", "< 10 MB", growth < 10)
    targets.row(
        "... lag, first and last tenth", "", f"{first:.0f}, {last:.0f} ms", "", "flat", last < first + 1e3 / RATE
    )
    targets.row(
        "... frames dropped", "", f"{dropped} of {sum(it.frames for it in results.cameras) + dropped}", "", "", True
    )


def main():
    arguments = parser(__doc__)
    arguments.add_argument("checkpoint", type=Path)
    arguments.add_argument("--data", type=Path, required=True, help="its photographs also make the videos")
    arguments.add_argument("--video", type=Path, help="a 1080p video of your own, to time as well")
    arguments.add_argument("--photographs", type=Path, help="a folder of large JPEGs of your own, to time as well")
    arguments.add_argument("--minutes", type=float, default=10, help="of cameras, from `make mediamtx`; 0 for none")
    arguments.add_argument("--only-cameras", action="store_true")
    options, targets, watch = arguments.parse_args(), Targets(), replay.Stopwatch()
    from ultralytics import YOLO

    samples, model, first = load_dataset(options.data).samples, YOLO(options.checkpoint), stock_photographs()[0]
    with scratch() as name:
        folder = Path(name)
        (large := folder / "large").mkdir()
        for index, picture in enumerate(twelve_megapixels(samples[:12])):
            cv2.imwrite(str(large / f"{index}.jpg"), picture, [cv2.IMWRITE_JPEG_QUALITY, 90])
        video = videos.write_video(folder / "wall.mp4", itertools.islice(panning(samples, 1080), 300), 30)
        jobs = [("640-pixel JPEGs to boxes", samples[0].path.parent, {}, 1.8)]
        for title, it in {"1080p H.264": video, "Your video": options.video}.items():
            jobs += [(f"{title} to boxes", it, {}, 2), ("... with annotated video", it, {"draw": True}, 2)] * bool(it)
        for title, it in {"12-megapixel JPEGs": large, "Your large JPEGs": options.photographs}.items():
            jobs += [
                (f"{title} to boxes", it, {}, 2),
                ("... with --reduce-jpeg", it, {"reduce_jpeg": True}, None),
            ] * bool(it)
        single, batched = (tfexport.export_onnx(options.checkpoint, batch=it, out=folder).onnx for it in (1, CAMERAS))
        list(model.predict(first, **PEER))
        with watch.replaying_peer(), replay.detector(single) as one:
            list(model.predict(first, **PEER)), one(first)
            file_rows(targets, model, watch, one, [] if options.only_cameras else jobs, folder)
            if options.minutes:
                frames = itertools.islice(panning(samples, 720), 250)
                feed = videos.write_video(folder / "camera.mp4", frames, RATE, bf="0", g="50", b="2M")
                with replay.detector(batched) as many:
                    many([first] * CAMERAS)
                    camera_rows(targets, model, watch, many, feed, options.minutes, folder)
    targets.finish()


if __name__ == "__main__":
    main()
