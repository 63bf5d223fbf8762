"""Between the `native` layout and the tensors of an Ultralytics network."""

from typing import Any

import torch
from torch import Tensor


def to_network_input(images: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """uint8 [B, H, W, C] BGR to [B, C, H, W] RGB from 0 to 1."""
    planes = images.to(dtype).permute(0, 3, 1, 2)
    if planes.shape[1] == 3:  # grey and multispectral images keep their order
        planes = planes.flip(1)
    return planes / 255


def to_native_output(result: Any) -> Tensor:
    """[B, 4 + classes, anchors] of centre, size and scores to [B, anchors, 6]."""
    prediction: Tensor = (result[0] if isinstance(result, tuple | list) else result).float()
    centre, half = prediction[:, :2], prediction[:, 2:4] / 2
    score, class_id = prediction[:, 4:].max(dim=1, keepdim=True)
    return torch.cat([centre - half, centre + half, score, class_id.float()], dim=1).mT
