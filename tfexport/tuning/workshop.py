"""Making a candidate: its graph, its engine, something to run it, and in the end its checked artifact."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from tfexport import pipeline
from tfexport.artifact.manifest import EngineRecord
from tfexport.artifact.onnx_file import OnnxFile
from tfexport.artifact.store import BuildResult
from tfexport.calib.options import require_precision_support
from tfexport.calib.stored import read_calibration
from tfexport.core.errors import Unavailable
from tfexport.core.files import digest
from tfexport.core.options import BuilderOptions, Device
from tfexport.data.datasets import Dataset
from tfexport.engines.plans import build_plan
from tfexport.engines.toolchain import Toolchain
from tfexport.export.exporter import LastGraph
from tfexport.graph.simulation.sessions import open_graph
from tfexport.models.original import Original
from tfexport.runtime.loading import open_onnx, open_plan
from tfexport.runtime.runner import Runner
from tfexport.tuning.candidates import Candidate
from tfexport.tuning.journal import Journal

_GRAPHS_KEPT = 6


class Workshop:
    """`job` has a few images, which show where FP16's range is too small. With no toolchain, ONNX Runtime runs it."""

    def __init__(self, models: Mapping[str, Original], job: pipeline.Job, device: Device, journal: Journal) -> None:
        self._models, self._job, self._device, self._journal = models, job, device, journal
        self._traced = LastGraph()
        self._graphs = lru_cache(_GRAPHS_KEPT)(lambda candidate: self._finished(candidate).onnx)

    @property
    def builds_engines(self) -> bool:
        return self._job.toolchain is not None

    def onnx(self, candidate: Candidate) -> OnnxFile:
        return self._graphs(replace(candidate, builder=BuilderOptions()))

    def open(self, candidate: Candidate) -> Runner:
        onnx = self.onnx(candidate)
        if toolchain := self.toolchain(candidate):
            plan, record = self._plan(onnx, toolchain)
            return open_plan(plan, str(candidate), onnx.contract, record, self._device)
        return open_onnx(onnx.data, str(candidate), self._device)

    def simulate(self, candidate: Candidate) -> Runner:
        """With no engine. TensorRT may have a GPU that ONNX Runtime cannot use."""
        with contextlib.suppress(Unavailable):
            return open_graph(self.onnx(candidate), str(candidate), self._device)
        return open_graph(self.onnx(candidate), str(candidate), "cpu")

    def result(self, candidate: Candidate, checked_on: Dataset) -> BuildResult:
        """With the very engine that was timed: standard TensorRT may pick other kernels in each build."""
        finished, toolchain = self._finished(candidate, checked_on), self.toolchain(candidate)
        plan, record = self._plan(finished.onnx, toolchain) if toolchain else (None, None)
        return pipeline.run(pipeline.Built(pipeline.check(finished), plan, record))

    def toolchain(self, candidate: Candidate) -> Toolchain | None:
        chosen = self._job.toolchain and replace(self._job.toolchain, options=candidate.builder)
        return chosen and require_precision_support(chosen, candidate.graph.precision)

    def _finished(self, candidate: Candidate, checked_on: Dataset | None = None) -> pipeline.Finished:
        job, scales = replace(self._job, toolchain=self.toolchain(candidate)), ("scales", candidate.graph_name)
        if job.quantization and (path := self._journal.path(scales)).exists():
            job = replace(job, quantization=replace(job.quantization, source=read_calibration(path), qat=False))
        exported = pipeline.export(pipeline.Loaded(job, self._models[candidate.model], candidate.graph), self._traced)
        finished = pipeline.finish(replace(exported, job=replace(job, dataset=checked_on or job.dataset)))
        if finished.quantized:
            self._journal.write(scales, finished.quantized.file)
        return finished

    def _plan(self, onnx: OnnxFile, toolchain: Toolchain) -> tuple[bytes, EngineRecord]:
        def build() -> bytes:
            plan, record = build_plan(onnx, toolchain, self._job.progress)
            return record.model_dump_json().encode() + b"\n" + plan

        record, plan = self._journal.data(("plan", digest(onnx.data), toolchain.options), build).split(b"\n", 1)
        return plan, EngineRecord.model_validate_json(record)
