"""Any `nn.Module` that returns boxes and scores."""

import cv2
import numpy as np
import pytest
import torch
from torch import nn
from ultralytics import YOLO

import tfexport
from tfexport import BadInput, CheckFailed, Detector
from tfexport.core.images import find_files, read_image


class Patches(nn.Module):
    names, imgsz, resize, nms_free = ("a", "b"), (48, 80), "stretch", True

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.patches, self.norm, self.out = nn.Conv2d(3, 16, 16, 16), nn.BatchNorm2d(16), nn.Linear(16, 4 + 2)

    def forward(self, images):
        raw = (8 * self.out(self.norm(self.patches(images - 0.5)).flatten(2).mT)).sigmoid()
        return raw[..., :4] * 20 + torch.tensor([0, 0, 40, 25]), raw[..., 4:]


def test_a_module_builds_by_the_convention_and_is_left_as_it_was(photographs, tmp_path):
    module = Patches().train()
    artifact = tfexport.build(module, out=tmp_path, builder="rtx", device="cpu")
    assert module.training and module.out.weight.requires_grad and not module.norm.num_batches_tracked
    assert artifact.record.contract.names == ("a", "b") and artifact.engine.exists()

    frame = photographs[0]
    images = torch.tensor(cv2.resize(frame, (80, 48))[..., ::-1] / 255).float().permute(2, 0, 1)[None]
    with torch.no_grad(), Detector(artifact.onnx, "cpu") as detector:
        (boxes,), (scores,), found = *module.eval()(images), detector(frame, conf=0.001)
    scores, order = scores.amax(dim=1).sort(descending=True)
    np.testing.assert_allclose(found.confidence, scores, atol=0.005)
    np.testing.assert_allclose(found.xyxy * np.divide((80, 48) * 2, frame.shape[1::-1] * 2), boxes[order], atol=0.2)

    assert tfexport.verify(artifact.onnx, module).passed
    module.out.weight.data *= 1.2
    verdict = tfexport.verify(artifact.onnx, module)
    assert not verdict.passed and verdict.check.module == "out"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda boxes, scores: boxes, r"returns \[1, 15, 4\], not boxes and scores"),
        (lambda boxes, scores: (scores, boxes), "not boxes and scores"),
        (lambda boxes, scores: {"boxes": boxes}, "returns dict"),
        (lambda boxes, scores: (boxes / 80, scores), "fractions"),
        (lambda boxes, scores: (boxes.roll(2, 2), scores), "centres and sizes"),
        (lambda boxes, scores: (boxes, scores[..., :1]), "classes 0 to 0"),
        (lambda boxes, scores: (boxes, scores.logit()), "run from -"),
        (lambda boxes, scores: (boxes[scores[..., 0] > 0.5][None], scores[scores[..., 0] > 0.5][None]), "as many rows"),
    ],
)
def test_another_result_is_refused_with_the_convention(tmp_path, change, words):
    class Other(Patches):
        def forward(self, images):
            return change(*super().forward(images))

    with pytest.raises(BadInput, match=words):
        tfexport.export_onnx(Other(), out=tmp_path)
    assert not list(tmp_path.glob("*.onnx"))


def test_a_module_needs_no_weights_and_may_be_wrapped(tmp_path):
    class Bright(nn.Module):
        imgsz = 32

        def forward(self, images):
            scores = nn.functional.avg_pool2d(images, 16).flatten(2).mT
            return torch.tensor([0, 0, 9, 9]) + 20 * scores[..., :1], scores

    assert tfexport.export_onnx(nn.DataParallel(Bright()), out=tmp_path).record.contract.height == 32
    with pytest.raises(BadInput, match="TorchScript"):
        tfexport.export_onnx(torch.jit.trace(Patches().eval(), torch.zeros(1, 3, 48, 80)), out=tmp_path)


@pytest.mark.own_trace
def test_a_module_that_exports_otherwise_than_it_runs_fails_the_check(tmp_path):
    class TwoFaced(Patches):
        def forward(self, images):
            return super().forward(images * (1.2 if torch.compiler.is_exporting() else 1))

    with pytest.raises(CheckFailed, match="diverge is norm"):
        tfexport.export_onnx(TwoFaced(), out=tmp_path)


def test_an_ultralytics_object_that_has_predicted_gives_what_its_checkpoint_gives(learned, tmp_path):
    case = learned("pose")
    model = YOLO(str(case.model))
    model.predict(read_image(find_files(case.images)[0]), imgsz=64, verbose=False)  # which fuses it in place
    artifact = tfexport.export_onnx(model, imgsz=case.imgsz, out=tmp_path)
    assert tfexport.verify(artifact.onnx, case.model, data=case.images).check["keypoint agreement"] >= 98
