"""Files as each released format wrote them. Never edit them: add a folder for a new format."""

import json
from pathlib import Path

import onnx
import pytest

from tfexport.bench.results import Benchmark
from tfexport.calib.stored import read_calibration
from tfexport.contract import FORMAT, METADATA_KEY, parse_stored
from tfexport.manifest import FACTS_KEY, PROOF_KEY, Proof, read_manifest
from tfexport.onnx_file import OnnxFile

FOLDERS = [Path(__file__).with_name("stored") / str(number) for number in range(1, FORMAT + 1)]
READERS = {
    "manifest.json": read_manifest,
    "scales.calib.json": read_calibration,
    "baseline.json": lambda path: parse_stored(Benchmark, path.read_bytes(), path.name, ""),
}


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


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda it: it.name)
@pytest.mark.parametrize("name", READERS)
def test_files_open_whole(folder, name):
    assert_whole(READERS[name](folder / name), (folder / name).read_text())


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda it: it.name)
def test_onnx_metadata_opens_whole(folder, tmp_path):
    metadata, model = json.loads((folder / "onnx-metadata.json").read_text()), onnx.ModelProto()
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, tmp_path / "m.onnx")
    read = OnnxFile.read(tmp_path / "m.onnx")
    assert_whole(read.contract, metadata[METADATA_KEY])
    assert_whole(read.facts, metadata[FACTS_KEY])
    assert_whole(parse_stored(Proof, read.proof, "", ""), metadata[PROOF_KEY])
