"""The public runtime."""

import ctypes
import os
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, overload

from typing_extensions import Unpack

from tfexport.core.errors import BadInput
from tfexport.core.images import Image
from tfexport.core.keywords import CallKeywords, require_known
from tfexport.core.options import Device, StrPath
from tfexport.runtime import gpus, inputs, streaming, tiled
from tfexport.runtime.detections import Detections
from tfexport.runtime.loading import open_artifact
from tfexport.runtime.nms import PostprocessOptions
from tfexport.runtime.runner import Runner
from tfexport.runtime.sets import MultiSizePool
from tfexport.runtime.tiles import Tiling


class Detector:
    """Finds objects with an `.engine` or `.onnx` artifact. Any number of threads may share one.

    A frame is a uint8 array of any size, [H, W, 3] BGR or [H, W] grey; an image's path; a Pillow image; or a tensor on
    the CPU. An engine also takes a GPU array (`__cuda_array_interface__`) of its input's own size. Given a list of
    artifacts of one model, the detector sends each frame to the size that fits it best.
    """

    def __init__(self, artifact: StrPath | Runner | Sequence[StrPath], device: Device = None) -> None:
        given: Any = artifact if isinstance(artifact, list | tuple) else [artifact]
        self._pools = MultiSizePool(it if isinstance(it, Runner) else open_artifact(it, device) for it in given)
        self.contracts = self._pools.contracts
        self.contract = self.contracts[0]
        self.names = self.contract.names
        self.backend = self._pools.backend
        self.gpu = gpus.choose(device) if self._pools.on_gpu else None
        self._close = weakref.finalize(self, _close, self._pools, os.getpid())

    @overload
    def __call__(self, frames: Image | StrPath, **options: Unpack[CallKeywords]) -> Detections: ...
    @overload
    def __call__(self, frames: list[Any] | tuple[Any, ...], **options: Unpack[CallKeywords]) -> list[Detections]: ...
    @overload
    def __call__(self, frames: Any, **options: Unpack[CallKeywords]) -> Any: ...
    def __call__(self, frames: Any, **options: Unpack[CallKeywords]) -> Detections | list[Detections]:
        """Detect in one frame, or in a list or a stack of any length.

        Options: `conf=0.25`, `iou=0.7`, `classes=None` (indices or names), `max_det=300`, `agnostic_nms=False`.
        An artifact with NMS in its graph has its own defaults. `tile=True` also looks at a large frame in
        tiles of `tile_size` (the input's) that share `tile_overlap=0.2`.
        """
        postprocess = self._postprocess(options)
        if Tiling.of(options, self.contract):
            several = inputs.is_several(frames)
            found = list(self.stream(frames if several else [frames], **options))
            return found if several else found[0]
        if not inputs.is_several(frames):
            return self._detect([frames], postprocess)[0]
        if len(frames) <= (self.contract.batch if len(self.contracts) == 1 else 1):
            return self._detect(frames, postprocess) if len(frames) else []
        return list(streaming.stream(self._pools, self._read(frames), postprocess))

    def stream(self, frames: Iterable[Any], **options: Unpack[CallKeywords]) -> Generator[Detections, None, None]:
        """Yield each frame's detections in order, with the options of a call.

        `frames` is read on another thread, at most four batches ahead.
        """
        if inputs.is_single(frames):
            raise BadInput(
                "stream() was given a single frame or path.",
                "Pass an iterable of frames, or call the detector. tfexport.stream takes videos and cameras.",
            )
        postprocess = self._postprocess(options)
        if tiling := Tiling.of(options, self.contract):
            for found in tiled.stream(self._pools, self._read(frames), tiling, postprocess):
                yield found[: options.get("max_det")]  # by default, only each tile has a limit
        else:
            yield from streaming.stream(self._pools, self._read(frames), postprocess)

    def _read(self, frames: Iterable[Any]) -> Iterator[Any]:
        return (inputs.as_frame(it, self.contract.channels) for it in frames)

    def _detect(self, given: Iterable[Any], postprocess: PostprocessOptions) -> list[Detections]:
        frames = list(self._read(given))
        pool = self._pools.choose(frames[0])
        worker = pool.take()
        try:
            for frame in frames:
                worker.add(frame)
            return worker.detect(postprocess)
        finally:
            pool.give_back(worker)

    def _postprocess(self, options: CallKeywords) -> PostprocessOptions:
        require_known(options, CallKeywords.__annotations__, "a Detector")
        conf, iou, max_det = options.get("conf"), options.get("iou"), options.get("max_det")
        classes, agnostic_nms = options.get("classes"), options.get("agnostic_nms")
        usual, class_ids = self.contract.nms or PostprocessOptions, None
        if classes is not None:
            wanted = classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]
            class_ids = [index for item in wanted for index in self._class_ids(item)]
        return PostprocessOptions(
            usual.conf if conf is None else conf,
            usual.iou if iou is None else iou,
            usual.max_det if max_det is None else max_det,
            usual.agnostic if agnostic_nms is None else agnostic_nms,
            class_ids,
        )

    def _class_ids(self, item: object) -> list[int]:
        if item in self.names:
            return [index for index, name in enumerate(self.names) if name == item]  # a name may stand twice
        if isinstance(item, Integral) and 0 <= int(item) < len(self.names):
            return [int(item)]
        raise BadInput(
            f"this model has no class {item!r}.",
            f"Use an index from 0 to {len(self.names) - 1}, or a name such as {self.names[0]!r}.",
        )

    def close(self) -> None:
        """Free the model and all buffers. Calls in progress on other threads finish first."""
        self._close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close(pools: MultiSizePool, opened_in: int) -> None:
    if os.getpid() == opened_in:
        pools.close()
    else:  # a forked child would wait for threads that it does not have, so it never frees them, even at exit
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pools))
