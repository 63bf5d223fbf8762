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
    with pytest.MonkeyPatch.context() as patch:
        with contextlib.suppress(ImportError, AttributeError):  # PyTorch builds this table anew for each export
            from torch.onnx._internal.exporter._registration import ONNXRegistry

            patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        if "PYTEST_XDIST_WORKER" in os.environ:  # the other cores have workers of their own
            import onnxruntime as ort

            def one_thread(make=ort.SessionOptions):
                options = make()
                options.intra_op_num_threads = 1
                return options

            patch.setattr(ort, "SessionOptions", one_thread)
        yield


_traced = {}


@pytest.fixture(autouse=True)
def trace_once(request):
    """Tracing is most of a small build. A test that plants a fault in it is marked `own_trace`."""

    def trace(model, contract, real=tracing.trace):
        classes = tuple(map(type, model.network.modules()))
        key = model.source.sha256 or model.source.name, classes, contract.model_dump_json(exclude={"precision"})
        if key not in _traced:
            _traced[key] = real(model, contract)
        return _traced[key].clone()

    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("own_trace"):
            patch.setattr(tracing, "trace", trace)
        yield
