"""Files as each released format wrote them. Never edit them: add a folder for a new format."""

import json
import shutil

import onnx
import pytest

import tfexport
from tests.support.paths import STORED
from tfexport import shapes
from tfexport.artifact.contract import METADATA_KEY
from tfexport.artifact.manifest import CHECK_KEY, INFO_KEY, CheckRecord, GraphInfo, read_manifest
from tfexport.artifact.onnx_file import OnnxFile
from tfexport.artifact.stored import parse_stored
from tfexport.bench.results import Benchmark
from tfexport.calib.stored import read_calibration
from tfexport.models.transformer import TransformerBlock, TransformerLayer
from tfexport.serving.folder import Inventory

FOLDERS = [STORED]
READERS = {
    "manifest.json": read_manifest,
    "scales.calib.json": read_calibration,
    "baseline.json": lambda path: parse_stored(Benchmark, path.read_bytes(), path.name, ""),
    "tfexport-package.json": lambda path: parse_stored(Inventory, path.read_bytes(), path.name, ""),
    "artifacts/tiny-64x96-fp16.json": read_manifest,
    "artifacts/tiny-64x96-int8.json": read_manifest,
    "artifacts/tiny-64x96-int8.calib.json": read_calibration,
}


@pytest.fixture(params=FOLDERS, ids=lambda it: it.name)
def folder(request):
    return request.param


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """What tiny.pt was trained on."""
    return shapes.generate(tmp_path_factory.mktemp("shapes"))


def assert_whole(read, text):
    """Later formats may add fields, but lose none."""

    def within(stored, found):
        if isinstance(stored, dict):
            return all(key in found and within(value, found[key]) for key, value in stored.items())
        if isinstance(stored, list):
            return len(stored) == len(found) and all(map(within, stored, found))
        return stored == found

    stored = json.loads(text)
    stored.pop("ok", None)  # a report's verdict, which is worked out again
    assert within(stored, json.loads(read.model_dump_json()))


@pytest.mark.parametrize("name", READERS)
def test_files_open_whole(folder, name):
    assert_whole(READERS[name](folder / name), (folder / name).read_text())


def test_onnx_metadata_opens_whole(folder, tmp_path):
    metadata, model = json.loads((folder / "onnx-metadata.json").read_text()), onnx.ModelProto()
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, tmp_path / "m.onnx")
    read = OnnxFile.read(tmp_path / "m.onnx")
    assert_whole(read.contract, metadata[METADATA_KEY])
    assert_whole(read.facts, metadata[INFO_KEY])
    assert_whole(parse_stored(CheckRecord, read.check_record, "", ""), metadata[CHECK_KEY])


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_artifacts_verify_build_and_package(folder, dataset, precision, tmp_path):
    path = folder / "artifacts" / f"tiny-64x96-{precision}.onnx"
    verdict = tfexport.verify(path, folder / "tiny.pt", data=dataset)
    assert verdict.passed and verdict.check["mAP"] > 70
    built = tfexport.build(path, out=tmp_path, device="cpu")
    assert built.onnx.read_bytes() == path.read_bytes() and built.record.onnx == read_manifest(path).onnx
    assert built.record.engine.kernels.count <= read_manifest(path).engine.kernels.count
    assert "detector/1/model.onnx" in tfexport.package(path, "triton", out=tmp_path / "models").files


def test_the_checkpoint_builds_with_its_calibration_file(folder, dataset, tmp_path):
    scales = folder / "artifacts" / "tiny-64x96-int8.calib.json"
    options = {"imgsz": "64x96", "precision": "int8", "calib": scales, "data": dataset, "out": tmp_path}
    record = tfexport.export_onnx(folder / "tiny.pt", **options).record.onnx
    assert record.check["mAP"] > 70 and record.facts.transformer_blocks == 1
    assert record.quantization.layers == read_calibration(scales).summary.layers


def test_only_the_rewrites_tell_whether_format_1_was_optimized(folder):
    stored = json.loads(json.loads((folder / "onnx-metadata.json").read_text())[INFO_KEY])
    assert GraphInfo(**stored).optimized and not GraphInfo(**{**stored, "rewrites": {}}).optimized


def test_a_stopped_run_resumes(folder, dataset, tmp_path):
    run = tfexport.train(resume=shutil.copytree(folder / "stopped-run", tmp_path / "run"), data=dataset)
    assert run.outcome.resumed_after == 1 and run.best.exists()


def test_a_manifest_with_preprocessing_opens_whole():
    path = STORED.parent / "2" / "manifest.json"
    assert_whole(manifest := read_manifest(path), path.read_text())
    assert (manifest.format, manifest.contract.preprocessing.before_crop) == (2, (64, 64))


def test_a_trained_calibration_file_opens_whole_and_builds(dataset, tmp_path):
    path = STORED.parent / "2" / "trained.calib.json"
    assert_whole(calibration := read_calibration(path), path.read_text())
    options = {"precision": "int8", "calib": path, "data": dataset, "out": tmp_path}
    assert tfexport.export_onnx(STORED / "tiny.pt", **options).record.onnx.check["mAP"] > 70
    assert calibration.format == 2 and all(calibration.layers[it].trained for it in calibration.summary.layers)


def test_the_classes_that_checkpoints_name_stay_where_they_are():
    """Ultralytics imports them by the path that was pickled."""
    assert b"tfexport.models.transformer" in (STORED / "tiny.pt").read_bytes()
    assert {TransformerBlock.__module__, TransformerLayer.__module__} == {"tfexport.models.transformer"}
