"""Videos that FFmpeg writes, and cameras on loopback: a real RTSP server, and HTTP. The benchmarks use them too."""

import contextlib
import functools
import http.server
import itertools
import json
import socket
import subprocess
import tempfile
import threading
import time
from fractions import Fraction
from pathlib import Path

import av
import cv2

from tests.support.paths import ROOT

MEDIAMTX = ROOT / ".venv-mediamtx" / "bin" / "mediamtx"
USER, PASSWORD = "viewer", "s3cr#t@x"


def write_video(path, pictures, rate=25, codec="libx264", stamps=None, muxing=None, tags=(), **options):
    """`stamps` count frames. `tags` are attributes of the encoder, such as `pix_fmt` or `colorspace`."""
    with av.open(f"file:{path}", "w", options=muxing or {}) as container:
        stream = container.add_stream(codec, rate, options={"preset": "veryfast", **options} if "264" in codec else {})
        encoder, tags = stream.codec_context, {"pix_fmt": "yuv420p", **dict(tags)}
        for index, (stamp, picture) in enumerate(zip(stamps or itertools.count(), pictures, strict=False)):
            if not index:
                encoder.height, encoder.width = picture.shape[:2]
                for name, value in tags.items():
                    setattr(encoder, name, value)
            wanted = {"dst_colorspace": tags.get("colorspace"), "dst_color_range": tags.get("color_range")}
            frame = av.VideoFrame.from_ndarray(picture.copy(), "bgr24").reformat(format=tags["pix_fmt"], **wanted)
            frame.pts, frame.time_base = stamp, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def rtsp_server():
    """Its host and port. Anyone may publish, and reading needs the password."""
    port, off = free_port(), dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False)
    users = [
        {"user": "any", "permissions": [{"action": "publish"}]},
        {"user": USER, "pass": PASSWORD, "permissions": [{"action": "read"}]},
    ]
    settings = {"rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"], "authInternalUsers": users, **off}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "mediamtx.yml").write_text(json.dumps({**settings, "paths": {"all_others": {}}}))
        with subprocess.Popen([MEDIAMTX], cwd=folder, stdout=subprocess.DEVNULL) as server:
            try:
                while server.poll() is None:
                    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                        break
                    time.sleep(0.02)
                yield f"127.0.0.1:{port}"
            finally:
                server.kill()


@contextlib.contextmanager
def publishing(video, url):
    """Sends a video with no B-frames again and again, at its own rate."""
    stopped = threading.Event()
    with av.open(str(video)) as source, av.open(url, "w", "rtsp", options={"rtsp_transport": "tcp"}) as target:
        stream, rate = target.add_stream_from_template(source.streams.video[0]), source.streams.video[0].average_rate
        packets = [(bytes(it), it.is_keyframe) for it in source.demux(video=0) if it.size]
        target.start_encoding()

        def send():
            start = time.monotonic()
            for index, (data, key) in enumerate(itertools.cycle(packets)):
                if stopped.wait(start + index / float(rate) - time.monotonic()):
                    return
                packet = av.Packet(data)
                packet.stream, packet.is_keyframe, packet.time_base = stream, key, Fraction(1, round(float(rate)))
                packet.pts = packet.dts = index
                target.mux(packet)

        (thread := threading.Thread(target=send, daemon=True)).start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()


class _Handler(http.server.SimpleHTTPRequestHandler):
    """Files, with no ranges; `/live/N`, an MJPEG camera that hangs up after N frames; `/unsized/FILE`; `/silent`."""

    def do_GET(self):
        self.server.requests.append(self.path)
        with contextlib.suppress(ConnectionError):
            if self.path == "/silent":
                self.server.closing.wait()
            elif self.path.startswith("/live/"):
                self._film(int(self.path.split("/")[2]))
            elif self.path.startswith("/unsized/"):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(Path(self.directory, self.path.split("/")[2]).read_bytes())
            else:
                super().do_GET()

    def _film(self, count):
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        data = cv2.imencode(".jpg", self.server.picture)[1].tobytes()
        for _ in range(count):
            self.wfile.write(
                b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(data), data)
            )
            if self.server.closing.wait(0.02):
                return

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def http_server(folder, picture):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Handler, directory=folder)) as server:
        server.requests, server.picture, server.closing = [], picture, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
