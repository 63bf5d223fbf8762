"""PyTorch behind the runner interface: as the reference of every check, and as users deploy it."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tfexport.artifact.contract import Contract
from tfexport.core.errors import BadInput, Unavailable
from tfexport.models.code.blame import NOT_AS_TRAINED, blame
from tfexport.models.code.selections import Selections
from tfexport.models.layouts import to_network_input, to_outputs
from tfexport.models.model import Model
from tfexport.runtime.gpus import Gpu
from tfexport.runtime.layouts import SCORES
from tfexport.runtime.runner import Outputs, Runner


class TorchRunner(Runner):
    def __init__(self, model: Model, contract: Contract, gpu: Gpu | None = None) -> None:
        self._model, self._name, self.network, self._gpu = model, model.source.name, model.network, gpu
        self.contract = contract.model_copy(update={"layout": "native", "nms": None})
        self.transformer_blocks = model.transformer_blocks
        weight = next(model.network.parameters(), torch.empty(0, device=f"cuda:{gpu.index}" if gpu else "cpu"))
        self._dtype, self.device, self.on_gpu = weight.dtype, weight.device, gpu is not None
        self.clock = "CUDA events" if gpu else self.clock
        where = f"CUDA on {gpu.name}" if gpu else "CPU"
        self.backend = f"PyTorch {torch.__version__}, FP{8 * weight.element_size()}, {where}"
        self.input = np.zeros(contract.input_shape, np.uint8)

    @classmethod
    def reference(cls, model: Model, contract: Contract) -> "TorchRunner":
        """The unmodified model in FP32 on the CPU, one image at a time."""
        return cls(model, contract.model_copy(update={"batch": 1}))

    @classmethod
    def deployed(cls, model: Model, contract: Contract, gpu: Gpu | None) -> "TorchRunner":
        """As its users run it, which is in FP16 only on a GPU."""
        model = model.deployed()
        if gpu:
            if not torch.cuda.is_available():
                raise Unavailable("this PyTorch build cannot use the GPU.", "Install one that suits the driver.")
            model.network.to(f"cuda:{gpu.index}", torch.float32 if contract.precision == "fp32" else torch.float16)
        return cls(model, contract, gpu)

    def network_input(self) -> Tensor:
        return to_network_input(torch.from_numpy(self.input).to(self.device), self.contract, self._dtype).contiguous()

    def running(self) -> contextlib.AbstractContextManager[None]:
        return self._model.running()

    @torch.no_grad()
    def _run(self) -> Outputs:
        try:
            decoded = self._model.predict(self.network_input())
            outputs = to_outputs(decoded, self.contract)
        except Exception as error:  # the forward pass may be the user's own code
            raise BadInput(
                f"{self._name} does not run in PyTorch at {self.contract.size}: {blame(error, self.network)}",
                NOT_AS_TRAINED,
            ) from error
        specs = self.contract.outputs
        if [it.shape for it in outputs] != [spec.shape for spec in specs]:
            raise BadInput(
                f"{self._name} predicts {list(outputs[0].shape)}, but its head describes {list(specs[0].shape)}.",
                "Return as many rows for every image: leave thresholds and NMS to tfexport."
                if self.contract.head.queries
                else "The head must return what its stock class does: for Detect, [batch, 4 + classes, cells].",
            )
        arrays = {spec.name: it.contiguous().cpu().numpy() for spec, it in zip(specs, outputs, strict=True)}
        if self.on_gpu or decoded.class_ids is not None:
            return arrays
        return {**arrays, SCORES: decoded.to_scores(decoded.classes).numpy()}

    @torch.no_grad()
    def time_network(self) -> float:
        if not self.on_gpu:
            return super().time_network()
        with torch.cuda.device(self.device), self.running():
            images, start, end = self.network_input(), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            self.network(images)
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end))

    def own_gpu_bytes(self) -> int | None:
        if not self.on_gpu:
            return None
        torch.cuda.reset_peak_memory_stats(self.device)
        resting = torch.cuda.memory_allocated(self.device)
        self.run()
        weights = sum(tensor.nbytes for tensor in self.network.state_dict().values())
        return int(weights + torch.cuda.max_memory_allocated(self.device) - resting)

    @property
    def modules(self) -> list[str]:
        return [name for name, _ in self.network.named_modules()]

    @torch.no_grad()
    def watch(
        self, modules: Iterable[str], visit: Callable[[str, np.ndarray], None], selections: Sequence[np.ndarray]
    ) -> None:
        """Run, and show `visit` each output of these modules as it is made. Each top-k's indices are as given."""

        def hook(name: str, _module: object, _inputs: object, output: object) -> None:
            if isinstance(output, Tensor) and output.ndim > 1:
                visit(name, output.numpy())

        with contextlib.ExitStack() as hooks, Selections(selections):
            for name in modules:
                hooks.enter_context(self.network.get_submodule(name).register_forward_hook(partial(hook, name)))
            self._model.predict(self.network_input())

    def fork(self) -> "TorchRunner":
        return TorchRunner(self._model, self.contract, self._gpu)
