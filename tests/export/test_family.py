"""A model that shares nothing with YOLO goes through the pipeline on the protocol and the contract alone."""

import contextlib
import copy
from dataclasses import dataclass

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from tfexport import CheckFailed, Detector, pipeline
from tfexport.artifact.contract import Contract, Head, Preprocessing
from tfexport.artifact.manifest import Source
from tfexport.artifact.store import Destination
from tfexport.core.options import GraphOptions, Size
from tfexport.data.datasets import load_dataset
from tfexport.engines.toolchain import choose_toolchain
from tfexport.models.layouts import Decoded, to_network_input, to_outputs

QUERIES, SIZE, MEAN, STD = 12, Size(48, 80), (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)


class Queries(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.out = nn.Conv2d(3, 16, 16, 16), nn.Linear(16, 4 + 2)

    def forward(self, planes):
        raw = 4 * self.out(self.patches(planes).flatten(2).mT[:, :QUERIES])
        corners = raw[..., :4].sigmoid() * 20 + torch.tensor([0, 0, 40, 25])
        return Decoded(raw[..., 4:], corners, torch.sigmoid)


class Traced(nn.Module):
    """It gives the queries in reverse, as a top-k that rounding reordered would."""

    def __init__(self, network, contract, gain):
        super().__init__()
        self.network, self.contract, self.gain = copy.deepcopy(network), contract, gain

    def forward(self, images):
        decoded = self.network(self.gain * to_network_input(images, self.contract))
        return (to_outputs(decoded, self.contract)[0].flip(1),)


@dataclass
class Family:
    network: nn.Module
    preprocessing: Preprocessing
    gain: float = 1
    trained, recorded_score, training_size, head_name, transformer_blocks = True, None, None, "out", ()
    running, notes = contextlib.nullcontext, ()

    @property
    def source(self):
        return Source(name="queries", sha256=None, origin="")

    def contract(self, options):
        head = Head(kind="Queries", strides=(), queries=QUERIES, channels=(("box", 4), ("class", 2)), nms_free=True)
        shape = {"batch": 1, "height": options.size.height, "width": options.size.width, "channels": 3}
        about = {"names": ("a", "b"), "trained": True, "preprocessing": self.preprocessing}
        return Contract(precision=options.precision, head=head, **shape, **about)

    def predict(self, planes):
        return self.network(planes)

    def traceable(self, contract):
        return Traced(self.network, contract, self.gain)

    def keeps_its_output(self, module):
        return True

    def explain(self, contract, image, output):
        return None


def make(gain=1, **preprocessing):
    torch.manual_seed(0)
    wanted = Preprocessing(mean=MEAN, std=STD, size_multiple=16, **preprocessing)
    job = pipeline.Job(load_dataset(None), choose_toolchain("rtx", None, "cpu"))
    model = Family(Queries().eval(), wanted, gain)
    return model, pipeline.make(pipeline.Loaded(job, model, GraphOptions(SIZE)))


@pytest.mark.parametrize("preprocessing", [{"resize": "stretch", "colour_order": "bgr"}, {"padding": 0}])
def test_it_builds_and_detects_with_its_own_preprocessing(photographs, tmp_path, preprocessing):
    model, result = make(**preprocessing)
    assert result.record.contract.format == 2 and result.record.onnx.check["agreement"] > 97 and result.plan

    if "resize" in preprocessing:
        frame = photographs[0]
        fitted, scale = cv2.resize(frame, (80, 48)), np.divide(frame.shape[1::-1] * 2, (80, 48) * 2)
    else:
        frame, scale = cv2.resize(photographs[0], (80, 16)), None
        fitted = np.pad(frame, ((16, 16), (0, 0), (0, 0)))[..., ::-1]
    expected = model.network(torch.tensor((fitted / 255 - MEAN) / STD).float().permute(2, 0, 1)[None])
    scores, order = expected.classes[0].detach().sigmoid().amax(dim=1).sort(descending=True)
    with Detector(Destination(tmp_path, "queries", "", force=False).commit(result).onnx, "cpu") as detector:
        found = detector(frame, conf=0.001)
    np.testing.assert_allclose(found.confidence, scores, atol=0.005)
    if scale is not None:
        np.testing.assert_allclose(found.xyxy / scale, expected.corners[0, order].detach(), atol=0.2)


@pytest.mark.own_trace
def test_matching_rows_hides_no_fault():
    with pytest.raises(CheckFailed, match="score"):
        make(gain=1.2)
