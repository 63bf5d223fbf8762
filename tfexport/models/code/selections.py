"""What a forward pass picks by rank."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_TOP_K = (torch.topk, Tensor.topk)
_RANKING = (*_TOP_K, torch.sort, Tensor.sort, torch.argsort, Tensor.argsort)


class Selections(TorchFunctionMode):
    """Each top-k takes the next of the `given` indices that has its shape, in place of its own."""

    def __init__(self, given: Sequence[np.ndarray] = ()) -> None:
        super().__init__()
        self.made, self._given, self.picked = False, list(given), list[Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.made |= func in _RANKING
        self.picked += [result.indices] if func in _TOP_K else []
        if func in _TOP_K and self._given and self._given[0].shape == result.indices.shape:
            indices = torch.from_numpy(self._given.pop(0))
            axis = (kwargs or {}).get("dim", args[2] if len(args) > 2 else -1)
            return type(result)((args[0].gather(axis, indices), indices))
        return result
