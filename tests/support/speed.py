"""What keeps the suite within its time on two cores. None of it changes a result."""

import contextlib
import functools
import gc
import os

import pytest

from tfexport.export import trace as tracing


@pytest.fixture(scope="session", autouse=True)
def set_up_once():
    gc.freeze()  # or each full collection walks all of PyTorch
    gc.set_threshold(50_000)  # graphs are many small objects
    with pytest.MonkeyPatch.context() as patch:
        with contextlib.suppress(ImportError, AttributeError):  # PyTorch builds this table anew for each export
            from torch.onnx._internal.exporter._registration import ONNXRegistry

            patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        if "PYTEST_XDIST_WORKER" in os.environ:  # the other cores have workers of their own
            import onnxruntime as ort
            import torch

            def one_thread(make=ort.SessionOptions):
                options = make()
                options.intra_op_num_threads = 1
                return options

            patch.setattr(ort, "SessionOptions", one_thread)
            patch.setattr(torch, "set_num_threads", lambda _: None)  # Ultralytics takes every core, for good
        yield


@pytest.fixture(scope="session", autouse=True)
def trace_once():
    """Tracing is most of a small build. This gives the real function."""
    traced, real = {}, tracing.trace

    def trace(model, contract):
        classes = tuple(map(type, model.network.modules()))
        key = model.source.sha256 or model.source.name, classes, contract.model_dump_json(exclude={"precision"})
        if key not in traced:
            traced[key] = real(model, contract)
        return traced[key].clone()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracing, "trace", trace)
        yield real


@pytest.fixture(autouse=True)
def own_trace(request, trace_once):
    """For a test with that mark, which plants a fault in tracing."""
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("own_trace"):
            patch.setattr(tracing, "trace", trace_once)
        yield
