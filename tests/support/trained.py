"""Tiny networks of each kind, trained on generated shapes so that they really detect them.

tests/stored/trained keeps them. `python -m tests.support.trained KIND...` trains them again.
"""

import copy
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import yaml
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.data import ClassificationDataset, YOLODataset

from tests.support.networks import save
from tests.support.paths import TRAINED
from tfexport import shapes
from tfexport.core.files import read_yaml
from tfexport.models.yolo.architecture import build_network, task_of

IMGSZ = 96  # the 128x192 images are seen at 64x96, or by the classifier as a 96x96 centre crop

_BACKBONE = [
    [-1, 1, "Conv", [8, 3, 2]],
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 1, "Conv", [32, 3, 2]],
    [-1, 1, "C3k2", [32]],
    [-1, 1, "Conv", [32, 3, 2]],
    [-1, 1, "Conv", [32, 3, 2]],
]
_NECK = [[4, 1, "nn.Upsample", [None, 2, "nearest"]], [[-1, 3], 1, "Concat", [1]], [-1, 1, "Conv", [32]]]


def _detector(head, *arguments, **keys):
    return {"head": [*_NECK, [[8, 4, 5], 1, head, ["nc", *arguments]]], **keys}


_CONFIGS = {
    "detect": _detector("Detect"),
    "pose": _detector("Pose", "kpt_shape", kpt_shape=[3, 3]),
    "obb": _detector("OBB", 1),
    "segment": _detector("Segment", 8, 16),
    "yolov10": _detector("v10Detect"),
    "yolo26": _detector("Detect", end2end=True, reg_max=1),
    "classify": {"head": [[-1, 1, "Classify", ["nc"]]]},
}
KINDS = tuple(_CONFIGS)
_STEPS = {"classify": 60}
_BATCH = 8
_KEYPOINT_GAIN = 100.0  # at the usual 12, all keypoints stay at the centre in so short a run


def trained(kind, folder):
    """Write the dataset `folder/<kind>/` and return the checkpoint `folder/<kind>.pt`."""
    shapes.generate(folder / kind, task_of(_config(kind)))
    return Path(shutil.copy(TRAINED / f"{kind}.pt", folder))


def _config(kind):
    return {"nc": len(shapes.NAMES), "backbone": _BACKBONE, **_CONFIGS[kind]}


def _train(kind, folder):
    task = task_of(config := _config(kind))
    data = shapes.generate(folder / kind, task)
    args = get_cfg(overrides={"task": task, "imgsz": IMGSZ, "data": "data.yaml", "pose": _KEYPOINT_GAIN})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = build_network(copy.deepcopy(config), kind)
        network.args, network.names = args, dict(enumerate(shapes.NAMES))
        if task == "classify":
            dataset = ClassificationDataset(str(data / "train"), args)
            network.transforms, collate = dataset.torch_transforms, torch.utils.data.default_collate
        else:
            dataset = _detection_dataset(data, network)
            network.nc, collate = config["nc"], dataset.collate_fn
        _fit(network, [dataset[index] for index in range(len(dataset))], collate, _STEPS.get(kind, 400))
    network.args, network.criterion = vars(args), None
    if task == "classify":
        del network.args  # Ultralytics' trainer leaves a classifier none
    network.eval().requires_grad_(False)
    return save(network, TRAINED / f"{kind}.pt", epoch=-1, train_args=vars(args))


def classifier_from_ultralytics(folder, imgsz):
    """A run of Ultralytics' own trainer, for all that it saves beside the weights. It learns little."""
    data, model = shapes.generate(folder / "data", "classify", train=12, val=6), folder / "small-cls.yaml"
    model.write_text(yaml.safe_dump(_config("classify")))
    settings = {"epochs": 8, "batch": 4, "nbs": 4, "workers": 0, "device": "cpu", "plots": False, "amp": False}
    threads = torch.get_num_threads()
    YOLO(model, task="classify").train(data=str(data), imgsz=imgsz, project=str(folder), name="run", **settings)
    torch.set_num_threads(threads)
    return folder / "run" / "weights" / "last.pt"


def validation_images(kind, folder):
    """The folder of a kind's validation images. A classifier's lie in a subfolder for each class."""
    return folder / kind / ("val" if kind == "classify" else "images/val")


def _detection_dataset(data, network):
    return YOLODataset(
        img_path=str(data.parent / "images" / "train"),
        data={**read_yaml(data), "names": network.names},
        task=network.args.task,
        imgsz=IMGSZ,
        augment=False,
        hyp=network.args,
        rect=True,
        pad=0.0,
    )


def _fit(network, samples, collate, steps):
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps, pct_start=0.15)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.1  # Ultralytics' 0.03 lags too far behind so short a run
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the same weights on any number of cores
    network.train().to(memory_format=torch.channels_last)
    try:
        for _ in range(steps):
            batch = collate([copy.deepcopy(samples[index]) for index in torch.randperm(len(samples))[:_BATCH]])
            images = batch["img"] / 255 if batch["img"].dtype == torch.uint8 else batch["img"]
            network.loss({**batch, "img": images})[0].sum().backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 10)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    finally:
        torch.set_num_threads(threads)
    network.to(memory_format=torch.contiguous_format)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:]:
            _train(name, Path(scratch))
