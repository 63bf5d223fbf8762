"""Everything that needs a GPU, as one Markdown report: `make gpu-check`.

Each step is a process of its own, so a crash or a faulted CUDA context costs only that step.
The exit code is 0 if nothing failed, 1 if something did, 2 for bad input and 3 without a GPU or its TensorRT.
"""

import os
import platform
import re
import shlex
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

from common import ROOT, parser, scratch

import tfexport
from tfexport.bench.monitor import Monitor
from tfexport.core.files import replacing
from tfexport.core.machine import describe_cpu
from tfexport.core.sources import ModelSource
from tfexport.data.datasets import load_dataset
from tfexport.engines.environment import survey
from tfexport.engines.toolchain import choose_toolchain
from tfexport.runtime import gpus

BUILT_IN = ["yolo11n", "yolo11n-tf"]
PACKAGES = re.compile(r"(tensorrt|cuda[-_]bindings|onnx|torch$|ultralytics$|nvidia[-_]cudnn|pycuda|numpy$)", re.I)
PYTEST = ["-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]
MARK = b"mark.gpu"
LINES_KEPT = 150


class Check:
    def __init__(self, report, heading, folder, limit):
        self.rows, self.sections, self.failed = [], [], 0
        self._report, self._heading, self._folder, self._limit = report, heading, Path(folder), limit
        self.write()

    def run(self, arguments):
        """The output of a Python command, and what went wrong with it, if anything."""
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "PYTHONPATH": paths, "PYTHONFAULTHANDLER": "1", "COLUMNS": "160"}
        with (self._folder / "output").open("w+", errors="replace") as output:
            command, streams = [sys.executable, *map(str, arguments)], {"stdout": output, "stderr": subprocess.STDOUT}
            try:
                code = subprocess.run(command, cwd=ROOT, env=environment, timeout=self._limit, **streams).returncode
                fault = f"crashed (signal {-code})" if code < 0 else f"failed (exit code {code})" if code else None
            except subprocess.TimeoutExpired:
                fault = f"stopped after {self._limit:g} s"
            output.seek(0)
            return output.read(), fault

    def command(self, name, *arguments):
        print(f"{name} ...", flush=True)
        output, fault = self.run(arguments)
        missed = fault == "failed (exit code 1)" and " MISSED |" in output and "Traceback" not in output
        self.add(name, "missed a target" if missed else fault)
        self.quote(name, f"$ python {shlex.join(map(str, arguments))}\n{output}")

    def tests(self):
        # Other files import packages that a Jetson may lack, or crash on.
        marked = [it.relative_to(ROOT) for it in sorted(ROOT.glob("tests/**/test_*.py")) if MARK in it.read_bytes()]
        output, fault = self.run([*PYTEST, "--collect-only", "--continue-on-collection-errors", *marked])
        if fault:
            self.add("Collecting the tests", fault)
            self.quote("Collecting the tests", output)
        for test in dict.fromkeys(re.findall(r"^tests/[\w/]+\.py::\w+", output, re.MULTILINE)):
            print(f"{test} ...", flush=True)
            results = self._folder / "results.xml"
            results.unlink(missing_ok=True)
            output, fault = self.run([*PYTEST, test, f"--junit-xml={results}"])
            before = self.failed
            for case in ElementTree.parse(results).iter("testcase") if results.exists() else ():
                broken, skipped = any(it.tag in ("failure", "error") for it in case), case.find("skipped")
                reason = None if skipped is None else skipped.get("message")
                self.add(case.get("name") or test, "failed" if broken else None, reason)
            if fault and self.failed == before:  # it died before its results, or after them
                self.add(test, fault)
            if fault:
                self.quote(test, output)

    def add(self, name, fault=None, skipped=None):
        self.failed += bool(fault)
        result = f"**{fault}**" if fault else f"skipped: {cell(skipped)}" if skipped else "passed"
        self.rows.append((name, result))
        print(f"  {name}: {result.strip('*')}", flush=True)
        self.write()

    def quote(self, name, output):
        lines = output.replace(str(self._folder), "<scratch>").replace(f"{ROOT}{os.sep}", "").splitlines()
        if len(lines) > LINES_KEPT:
            lines = [*lines[: LINES_KEPT // 3], "[...]", *lines[-2 * LINES_KEPT // 3 :]]
        self.sections.append(f"## {cell(name)}\n\n" + "\n".join(f"    {line}".rstrip() for line in lines))
        self.write()

    def write(self, finished=False):
        """After every step, so that an interrupted check leaves what it had."""
        skipped = sum(result.startswith("skipped") for _, result in self.rows)
        counts = f"{len(self.rows) - self.failed - skipped} passed, {self.failed} failed, {skipped} skipped."
        table = ["| Check | Result |", "|---|---|", *(f"| {cell(name)} | {result} |" for name, result in self.rows)]
        status = f"**{counts}**" if finished else f"**Not finished.** So far: {counts}"
        with replacing(self._report) as draft:
            parts = ["# tfexport GPU check", status, self._heading, "\n".join(table), *self.sections]
            draft.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
        return counts


def cell(text):
    """Text that Markdown leaves as it is."""
    return re.sub(r"([\\`*|<\[]|\b_|_\b)", r"\\\1", " ".join(str(text).split()))


def heading(gpu, models, data):
    environment, toolchain = survey()
    versions = sorted({f"{it.name} {it.version}" for it in metadata.distributions() if PACKAGES.match(it.name or "")})
    untrained = " (untrained: they find nothing, so NMS costs no time)" * (models is BUILT_IN)
    facts = {
        "GPU": gpu,
        "Driver": Monitor(gpu).state().driver or environment.driver,
        "Builder": toolchain.library.title,
        **{f"No {it.stops}": f"{it.cause} {it.remedy}" for it in environment.problems},
        "Host": f"{describe_cpu()}; {platform.platform()}; Python {platform.python_version()}",
        "Packages": ", ".join([f"tfexport {tfexport.__version__}", *versions]),
        "Models": ", ".join(Path(it).name for it in models) + untrained,
        "Images": data or "two stock photographs",
        "Started": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
    }
    return "\n".join(f"- {name}: {cell(value)}" for name, value in facts.items())


def benchmarks(check, models, data, peer, folder):
    images = ["--data", data] if data else []
    for model in models:
        check.command(
            f"Build {Path(model).name}", "-m", "tfexport", "build", model, *images, "--out", folder, "--force"
        )
    check.command("Latency, C3k2 beside the Transformer neck", "-m", "tfexport", "bench")
    if models is not BUILT_IN:
        eight_bits = ["--fp16", "--int8", "--calib", data] if data else []
        check.command("Latency of your models", "-m", "tfexport", "bench", *models, *images, *eight_bits)
    if data:
        check.command(
            "The best build for this GPU",
            "-m",
            "tfexport",
            "tune",
            models[0],
            *images,
            "--out",
            folder,
            "--force",
            "--time-limit",
            "1h",
        )
    check.command("Each rewrite's effect", "benchmarks/rewrites.py", models[-1])
    rows = ["--gpu-only", "--peer", peer, *models]
    check.command("Frame to boxes, beside Ultralytics", "benchmarks/runtime.py", *rows)
    if peer.exists():
        check.command("Engine alone, beside Ultralytics + ModelOpt", "benchmarks/engines.py", *rows)
    else:
        check.add("Engine alone, beside Ultralytics + ModelOpt", skipped="run make peer first")


def main(argv=None):
    arguments = parser(__doc__)
    arguments.add_argument("checkpoints", type=Path, nargs="*", help=f"detectors; default: {', '.join(BUILT_IN)}")
    arguments.add_argument("--data", type=Path, help="images for them; with these, INT8 is timed too")
    arguments.add_argument("--out", type=Path, default=Path("reports/gpu-check.md"))
    arguments.add_argument("--limit", type=float, default=7200, help="seconds for one step")
    options = arguments.parse_args(argv)
    if options.data and not options.checkpoints:
        arguments.error("--data is for checkpoints of your own; name them too")
    try:
        models = [it.absolute() for it in options.checkpoints] or BUILT_IN
        data = options.data and options.data.absolute()
        for model in models:
            ModelSource.parse(model)
        if data:
            load_dataset(data)
        gpu = gpus.choose(0)
        choose_toolchain()  # or every step would fail for one reason
        with scratch() as folder:
            check = Check(options.out, heading(gpu, models, data), folder, options.limit)
            check.tests()
            benchmarks(check, models, data, options.peer.absolute(), folder)
            print(f"{check.write(finished=True)} The report is {options.out}.")
    except tfexport.TfexportError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    return int(check.failed > 0)


if __name__ == "__main__":
    sys.exit(main())
