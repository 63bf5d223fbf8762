"""The Transformer block that stands in for a C3k2 in the neck.

Attribute names are those of checkpoints trained on a patched Ultralytics, which load into this class.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

import tfexport.models.yolo  # noqa: F401 - it imports Ultralytics offline, so it must come first

# isort: split
from ultralytics.nn.modules import Conv

_MANY_TOKENS = 4096  # past this, all scores at once would take gigabytes


class TransformerLayer(nn.Module):
    """Post-norm self-attention over all cells of a feature map, at half its width."""

    def __init__(self, channels: int, num_heads: int, dropout: float) -> None:
        super().__init__()
        self.attn_dim = channels // 2
        if num_heads < 1 or self.attn_dim % num_heads:
            raise ValueError(f"{num_heads} heads do not divide its {self.attn_dim} attention channels")
        self.num_heads = num_heads
        self.head_dim = self.attn_dim // num_heads
        self.scale = self.head_dim**-0.5
        self.conv_qkv = Conv(channels, 3 * self.attn_dim)
        self.dropout = nn.Dropout(dropout)
        self.proj = Conv(self.attn_dim, channels)
        self.ffn = nn.Sequential(Conv(channels, 2 * channels), nn.GELU(), Conv(2 * channels, channels))
        self.norm1 = nn.LayerNorm(channels, eps=1e-4)
        self.norm2 = nn.LayerNorm(channels, eps=1e-4)

    def forward(self, x: Tensor) -> Tensor:
        x = _over_channels(self.norm1, x + self.proj(self._attend(x)))
        return _over_channels(self.norm2, x + self.ffn(x))

    def _attend(self, x: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        # Channels last from here on: TensorRT then gathers all three with one kernel.
        tokens = self.conv_qkv(x).permute(0, 2, 3, 1).reshape(batch, height * width, 3, self.num_heads, self.head_dim)
        query, key, value = tokens.permute(2, 0, 3, 1, 4)
        if height * width > _MANY_TOKENS and not (self.training or torch.compiler.is_exporting()):
            attended = nn.functional.scaled_dot_product_attention(query, key, value, scale=self.scale)
        else:
            attended = self.dropout(((query * self.scale) @ key.transpose(2, 3)).softmax(dim=-1)) @ value
        return attended.transpose(1, 2).reshape(batch, height, width, self.attn_dim).permute(0, 3, 1, 2)


class TransformerBlock(TransformerLayer):
    """A 1x1 convolution to `c2` channels, then `num_layers` Transformer layers."""

    later_layers: Iterable[nn.Module]

    def __init__(self, c1: int, c2: int, num_heads: int = 4, num_layers: int = 1, dropout: float = 0.1) -> None:
        super().__init__(c2, num_heads, dropout)
        if num_layers < 1:
            raise ValueError(f"it cannot have {num_layers} layers")
        self.conv_in = Conv(c1, c2)
        self.later_layers = nn.ModuleList(TransformerLayer(c2, num_heads, dropout) for _ in range(num_layers - 1))

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(self.conv_in(x))
        for layer in getattr(self, "later_layers", ()):  # a patched Ultralytics always built one layer
            x = layer(x)
        return x


def _over_channels(norm: nn.Module, x: Tensor) -> Tensor:
    normed: Tensor = norm(x.permute(0, 2, 3, 1))
    return normed.permute(0, 3, 1, 2)
