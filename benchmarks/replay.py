"""CPU time with the network replayed, as it would be free on a GPU, for tfexport and for Ultralytics."""

import contextlib
import time

from host import Replaying

import tfexport
from tfexport.runtime.loading import open_artifact


class Remembering(Replaying):
    """Runs each input once. With `any_input`, the first answer serves for all."""

    def __init__(self, runner, any_input, answers=None):
        super().__init__(runner)
        self._any_input, self._answers = any_input, {} if answers is None else answers

    def _run(self):
        if (key := self._any_input or self.input[:, ::53, ::47].tobytes()) not in self._answers:
            self._answers[key] = self._runner.run()
        return self._answers[key]

    def fork(self):
        return Remembering(self._runner.fork(), self._any_input, self._answers)


def detector(onnx, any_input=True):
    return tfexport.Detector(Remembering(open_artifact(onnx, "cpu"), any_input))


class Stopwatch:
    """All threads' CPU time, less what replaying the peer's network takes."""

    def __init__(self):
        self._replaying = 0

    def now(self):
        return time.process_time() - self._replaying

    def milliseconds(self, job):
        """For each frame; the job returns their number."""
        start, frames = self.now(), job()
        return (self.now() - start) * 1e3 / frames

    @contextlib.contextmanager
    def replaying_peer(self, any_input=True):
        """Enter it after the peer has warmed up."""
        from ultralytics.nn.tasks import BaseModel

        real, answers = BaseModel.forward, {}

        def forward(network, images, *rest, **named):
            start = time.thread_time()
            if (key := any_input or images[..., ::53, ::47].numpy().tobytes()) not in answers:
                answers[key] = real(network, images[:1], *rest, **named)[0]
            output = answers[key].repeat(len(images), 1, 1)  # a copy, which its NMS may change
            self._replaying += time.thread_time() - start
            return output

        BaseModel.forward = forward
        try:
            yield
        finally:
            BaseModel.forward = real
