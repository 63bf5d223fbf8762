"""Tiny Transformer detectors, trained on generated shapes. They take minutes, so tests/stored/trained keeps them.

`python -m tests.support.detrs KIND FOLDER [STEPS]` trains one again, on a GPU if there is one.
"""

import copy
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import torch

from tfexport import shapes

SIDE = 128
QUERIES = 30
FOLDERS = ("rt_detr", "rt_detr_v2", "d_fine", "rf_detr")
KINDS = (*FOLDERS, "rtdetr")  # the last is Ultralytics'

_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1], "layer_type": "basic"}
_DECODER = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 64, "num_queries": QUERIES, "dropout": 0.0}
_HYBRID = {
    **_DECODER,
    "backbone_config": {"model_type": "rt_detr_resnet", "out_indices": [2, 3, 4], **_RESNET},
    "freeze_backbone_batch_norms": False,
    "encoder_in_channels": [16, 24, 32],
    "decoder_in_channels": [32] * 3,
    "encoder_hidden_dim": 32,
    "encoder_ffn_dim": 64,
    "hidden_expansion": 0.25,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "num_denoising": 0,
    "initializer_range": 0.1,
}
_PATCHES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "mlp_ratio": 2, "num_windows": 2}
_CONFIGS = {
    "rt_detr": _HYBRID,
    "rt_detr_v2": _HYBRID,
    "d_fine": {**_HYBRID, "decoder_n_points": [3, 6, 3], "depth_mult": 0.34, "lqe_hidden_dim": 16},
    "rf_detr": {
        **_DECODER,
        "backbone_config": {"model_type": "rf_detr_dinov2", "out_indices": [2, 3], "patch_size": 16, **_PATCHES}
        | {"image_size": SIDE, "initializer_range": 0.05},
        "decoder_self_attention_heads": 2,
        "decoder_cross_attention_heads": 2,
        "c2f_num_blocks": 1,
        "group_detr": 1,
        "init_std": 0.1,
    },
}
_ULTRALYTICS = {
    "nc": len(shapes.NAMES),
    "backbone": [
        [-1, 1, "HGStem", [8, 16]],
        [-1, 1, "Conv", [24, 3, 2]],
        [-1, 2, "HGBlock", [8, 32, 3]],
        [-1, 1, "Conv", [32, 3, 2]],
        [-1, 1, "AIFI", [64, 2]],
    ],
    "head": [
        [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
        [[-1, 2], 1, "Concat", [1]],
        [-1, 1, "RepC3", [32]],
        [[7, 4], 1, "RTDETRDecoder", ["nc", 32, QUERIES, 4, 2, 2, 64]],
    ],
}
_BATCH = 16


def train(kind, folder, steps=1200):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network, loss, save = (_transformers if kind in FOLDERS else _ultralytics)(kind)
    images, labels = _examples(device)
    optimizer = torch.optim.AdamW(network.to(device).train().parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        chosen = torch.randperm(len(images))[:_BATCH].tolist()
        (total := loss(images[chosen], [labels[it] for it in chosen])).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 200 == 0:
            print(kind, step, total.item(), flush=True)
    network.cpu().eval().requires_grad_(False)
    save(Path(folder))


def _examples(device):
    with tempfile.TemporaryDirectory() as folder:
        root = shapes.generate(folder, train=4096, val=1).parent
        images = [cv2.resize(cv2.imread(str(it)), (SIDE, SIDE)) for it in sorted(root.glob("images/train/*"))]
        rows = [np.loadtxt(it, np.float32, ndmin=2) for it in sorted(root.glob("labels/train/*"))]
    planes = torch.from_numpy(np.stack(images)).to(device).flip(3).permute(0, 3, 1, 2) / 255
    return planes.contiguous(), [torch.from_numpy(it).to(device) for it in rows]


def _transformers(kind):
    import transformers

    config = transformers.AutoConfig.for_model(kind, id2label=dict(enumerate(shapes.NAMES)), **_CONFIGS[kind])
    network = transformers.AutoModelForObjectDetection.from_config(config)
    name = "RfDetr" if kind == "rf_detr" else "RTDetr"
    processor = getattr(transformers, f"{name}ImageProcessor")(size={"height": SIDE, "width": SIDE})
    mean, std = (torch.tensor(it).view(3, 1, 1) for it in (processor.image_mean, processor.image_std))

    def loss(images, labels):
        pixels = (images - mean.to(images)) / std.to(images) if processor.do_normalize else images
        return network(pixels, labels=[{"class_labels": it[:, 0].long(), "boxes": it[:, 1:]} for it in labels]).loss

    def save(folder):
        network.half().save_pretrained(folder / kind)
        processor.save_pretrained(folder / kind)

    return network, loss, save


def _ultralytics(kind):
    import tfexport.models.yolo  # noqa: F401 - it imports Ultralytics offline

    tasks = sys.modules["ultralytics.nn.tasks"]
    network = tasks.RTDETRDetectionModel(copy.deepcopy(_ULTRALYTICS), verbose=False)
    network.nc, network.names = len(shapes.NAMES), dict(enumerate(shapes.NAMES))

    def loss(images, labels):
        rows, owners = torch.cat(labels), [index for index, it in enumerate(labels) for _ in it]
        batch = {"img": images, "cls": rows[:, 0], "bboxes": rows[:, 1:], "batch_idx": torch.tensor(owners)}
        return network.loss(batch)[0].sum()

    def save(folder):
        network.criterion, network.model[-1].shapes = None, []
        network.model[-1].anchors = network.model[-1].valid_mask = torch.empty(0)
        torch.save({"model": network.half(), "train_args": {"imgsz": SIDE}}, folder / f"{kind}.pt")

    return network, loss, save


if __name__ == "__main__":
    train(*sys.argv[1:3], *map(int, sys.argv[3:]))
