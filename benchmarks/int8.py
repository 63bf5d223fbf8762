"""INT8 beside Ultralytics + ModelOpt: calibrated on DATA's training photographs, measured on its validation ones.

Both graphs are executed by ONNX Runtime and go through the same builder, for sm89. The peer needs 5 GB at 512 images.
"""

import json
import shutil
import sys
from pathlib import Path

import cv2
import onnx
import onnx_ir as ir
from common import Targets, engine_milliseconds, listing_toolchain, measure, parser, scratch

import tfexport
from tfexport.artifact.contract import METADATA_KEY
from tfexport.calib.fusions import coverage
from tfexport.core.images import find_files, read_image
from tfexport.data.datasets import Sample, load_dataset
from tfexport.engines import kernels
from tfexport.engines.builder import build_engine
from tfexport.parity.agreement import Agreements, Findings
from tfexport.parity.comparison import predictions
from tfexport.runtime import gpus
from tfexport.runtime.onnx_runner import OnnxRunner

PEER = Path(__file__).resolve().with_name("peer_int8.py")
# The options of each build, and the share of the peer's loss that it may have.
BUILDS = {"region": (["--max-loss", "20"], 0.7), "default": ([], 0.5), "qat": (["--max-loss", "20", "--qat"], 0.5)}
PARTS = (*BUILDS, "cost", "search")
MANY = 512
VIEWS = 4  # of each validation photograph. Each is another draw of the rounding, which alone moves a loss by a point
TIGHT_BUDGET = 2  # the Transformer model is clearly over it


def ours(checkpoint, images, folder, *options):
    """Seconds, peak megabytes and the manifest's path."""
    command = [sys.executable, "-m", "tfexport", "build", checkpoint, "--int8", "--calib", images, *options]
    return *measure(command, folder), next(Path(folder, "artifacts").glob("*.onnx")).with_suffix(".json")


def peers(python, checkpoint, images, folder):
    copy = Path(shutil.copyfile(checkpoint, Path(folder, checkpoint.name)))
    return *measure([python.absolute(), PEER, copy, images], folder), copy.with_suffix(".int8.onnx")


def quantization(manifest):
    return json.loads(manifest.read_text())["onnx"]["quantization"]


def runnable(path, contract):
    """The peer's graph has the tensors of the `ultralytics` layout, and lacks only their description."""
    model = onnx.load(path)
    model.metadata_props.add(
        key=METADATA_KEY, value=contract.model_copy(update={"layout": "ultralytics"}).model_dump_json()
    )
    return model.SerializeToString()


def findings(graph, samples):
    runner = OnnxRunner(graph, "the graph", "cpu")
    return [Findings.of(runner.contract, it, entry.transform) for entry, it in predictions(runner, samples)]


def points_lost(expected, found):
    agreements = Agreements()
    for pair in zip(expected, found, strict=True):
        agreements.add(*pair)
    return agreements.losses()["boxes"].points


def activations(graph):
    return coverage(ir.from_proto(onnx.shape_inference.infer_shapes(onnx.load_model_from_string(graph))).graph)


def views(photographs, folder, count):
    """Each photograph as it is, then mirrored, then cropped ever more."""
    folder.mkdir()
    for index in range(count):
        turn, image = index // len(photographs), read_image(photographs[index % len(photographs)])
        image = image[turn // 2 * len(image) // 20 :, turn // 2 * image.shape[1] // 20 :]
        cv2.imwrite(str(folder / f"{index}.jpg"), image[:, ::-1] if turn % 2 else image)
    return [folder / f"{index}.jpg" for index in range(count)]


def accuracy(targets, python, checkpoint, data, folder, parts):
    train, samples = data / "coco/images/train", load_dataset(data / "coco/data.yaml").samples
    count = len(samples)
    more = views([it.path for it in samples], Path(folder, "views"), VIEWS * count)[count:]
    samples = [*samples, *map(Sample, more)]
    fp32 = tfexport.export_onnx(checkpoint, precision="fp32", out=Path(folder, "fp32"))
    peer, expected = (
        runnable(peers(python, checkpoint, train, folder)[2], fp32.record.contract),
        findings(fp32.onnx.read_bytes(), samples),
    )
    peers_found, theirs = findings(peer, samples), activations(peer)
    for part in parts:
        options, most_lost = BUILDS[part]
        seconds, _, manifest = ours(checkpoint, train, folder, *options)
        graph, summary = manifest.with_suffix(".onnx").read_bytes(), quantization(manifest)
        found, mine, loss = findings(graph, samples), activations(graph), summary["loss"]
        name = f"{checkpoint.name} {' '.join(options)}: agreement lost"
        for title, end in {name: count, f"... on {VIEWS} views of each": None}.items():
            targets.share(title, *(points_lost(expected[:end], it[:end]) for it in (peers_found, found)), "", most_lost)
        estimate = f"{loss['points']:.1f} ({loss['low']:.1f} to {loss['high']:.1f})"
        targets.row("... the build's own estimate", "", estimate, "", "", True)
        shares = (f"{it.activations:.0%}, {it.fused} of {it.convolutions} convolutions" for it in (theirs, mine))
        enough = mine.activations >= theirs.activations or not options
        targets.row("... activations in INT8", *shares, "", "the peer's" * bool(options), enough)
        targets.row("... multiply-adds in INT8", "", f"{summary['share']:.1%}", "", ">= 80%", summary["share"] >= 0.8)
        targets.row("... the whole build", "", f"{seconds:.0f} s", "", "<= 1200 s" * (part == "qat"), seconds <= 1200)
        if training := summary["training"]:
            done = f"{training['steps']} steps, {training['error_left']:.0%} of the squared error left"
            targets.row("... the training", "", done, "", "", True)
        if part == "region":
            engines(targets, [(peer, False), (graph, True)])


def engines(targets, builds):
    """TensorRT-RTX has two kernels for each INT8 convolution, so its counts have no target."""
    listings = [kernels.summarize(build_engine(it, listing_toolchain(), optimize=on).kernels) for it, on in builds]
    targets.row(
        "... the listing", *(f"{it.count} kernels, {it.traffic_bytes / 1e6:.0f} MB" for it in listings), "", "", True
    )
    if gpus.present():
        targets.times_less("... engine alone", *engine_milliseconds(builds), "ms", 1.3)
    else:
        targets.not_measured("... engine alone", ">= 1.3x")


def cost(targets, python, checkpoint, data, folder):
    views(find_files(data / "coco/images/train"), many := Path(folder, "many"), MANY)
    theirs, mine = peers(python, checkpoint, many, folder), ours(checkpoint, many, folder)
    targets.share(f"{checkpoint.name}, {MANY} images: time", theirs[0], mine[0], "s", 0.5)
    targets.share("... peak memory", theirs[1], mine[1], "MB", 0.5)


def search(targets, checkpoint, data, folder):
    seconds, _, manifest = ours(checkpoint, data / "coco/images/train", folder, "--max-loss", TIGHT_BUDGET)
    summary = quantization(manifest)
    remedies, share = len(summary["equalized"]) + len(summary["returned"]), summary["coverage"]["activations"]
    outcome = f"{seconds:.0f} s; remedies for {remedies} layers, {share:.0%} of activations left in INT8"
    name = f"{checkpoint.name}, --max-loss {TIGHT_BUDGET}: a build with the search"
    targets.row(name, "has none", outcome, "", "<= 180 s", seconds <= 180 and remedies > 0)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("data", type=lambda it: Path(it).resolve(), help="a folder with models/ and coco/")
    arguments.add_argument("--only", choices=PARTS, action="append")
    arguments.add_argument("--model", choices=["yolo11n", "yolo11n-transformer"], help="for the builds; default: both")
    options, targets = arguments.parse_args(), Targets("Ultralytics + ModelOpt")
    stock, transformer = (options.data / "models" / name for name in ("yolo11n.pt", "yolo11n-transformer.pt"))
    parts = options.only or PARTS
    builds = [it for it in BUILDS if it in parts]
    for checkpoint in [it for it in (stock, transformer) if builds and options.model in (None, it.stem)]:
        with scratch() as folder:
            accuracy(targets, options.peer, checkpoint, options.data, folder, builds)
    if "cost" in parts:
        with scratch() as folder:
            cost(targets, options.peer, stock, options.data, folder)
    if "search" in parts:
        with scratch() as folder:
            search(targets, transformer, options.data, folder)
    targets.finish()


main()
