import cv2
import numpy as np
import pytest
import torch

from tests.support import networks
from tfexport import pipeline
from tfexport.calib.formats import FORMATS
from tfexport.calib.region import Region
from tfexport.calib.statistics import Observer
from tfexport.core.options import GraphOptions, LoadOptions, Size
from tfexport.core.progress import silent
from tfexport.core.sources import ModelSource
from tfexport.data.datasets import load_dataset
from tfexport.data.feed import batches


@pytest.fixture(scope="package")
def folder(tmp_path_factory, photographs):
    """Crops of the stock photographs."""
    path, random = tmp_path_factory.mktemp("crops"), np.random.default_rng(0)
    for index in range(24):
        top, left = random.integers(300, size=2)
        cv2.imwrite(str(path / f"{index:02}.png"), photographs[index % 2][top : top + 384 : 6, left : left + 480 : 5])
    return path


@pytest.fixture(scope="package")
def fp16(tmp_path_factory, folder):
    """Residuals, an upsampled Concat, SPPF and a Transformer block."""
    neck = [[-1, 1, "SPPF", [32]], [-1, 1, "TransformerBlock", [64, 2]], [-1, 1, "nn.Upsample", [None, 2, "nearest"]]]
    head = [*neck, [[-1, 3], 1, "Concat", [1]], [-1, 1, "Conv", [32]], [[9, 6], 1, "Detect", ["nc"]]]
    network = networks.tiny(head=head)
    for branch in network.model[-1].cv2:  # small boxes, or all would be clipped to the whole frame
        branch[-1].bias.data = -2 * (torch.arange(64) % 16 - 1.0).abs()
    path = networks.save(network, tmp_path_factory.mktemp("model") / "neck.pt")
    model, job = pipeline.load(ModelSource.parse(path), LoadOptions(), silent), pipeline.Job(load_dataset(None))
    return pipeline.export(pipeline.Loaded(job, model, GraphOptions(Size(64, 96), precision="int8"))).onnx


@pytest.fixture(scope="package")
def observed(fp16, folder):
    """The graph, its INT8 region, and the statistics of three blocks of images."""
    model, samples = fp16.graph(), load_dataset(folder).samples
    region = Region(model, (), FORMATS["int8"])
    observer = Observer(model, fp16.contract, [it for group in region.groups for it in group.sources], None)
    return model, region, [observer.observe(batches(samples[start::3], fp16.contract), 8) for start in range(3)]
