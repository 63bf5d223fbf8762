"""The training loop, and the loss: objects' logits and edges, and a little of all that the last layers give.

The layers settle one by one, from the image onwards. Rounding gives each a lasting error, which its least change
redraws, so the layers after it can make up for that only once it stands still.
"""

import math
import time
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from tfexport.artifact.contract import Contract
from tfexport.artifact.quantization import Training
from tfexport.calib.final_error import BOX_WEIGHT
from tfexport.calib.qat.network import Network
from tfexport.calib.qat.student import Student
from tfexport.calib.qat.views import views
from tfexport.calib.region import Group
from tfexport.calib.simulator import Scales, Simulator
from tfexport.data.datasets import Sample
from tfexport.graph.simulation.widening import as_fp32
from tfexport.runtime.layouts import feed

STEPS = 4000
SECONDS = 15 * 60  # on a slow machine, the schedule runs by the clock instead
RATES = {"weights": 0.05, "biases": 0.005, "scales": 0.003}
_FIRST_SETTLES = 0.2  # of the schedule
_WARM_UP = 20  # steps
_OVERALL = 4
_FEW_OBJECTS = 10  # an image with less than this weight counts for less


def distil(
    simulator: Simulator, groups: Sequence[Group], scales: Scales, samples: Sequence[Sample]
) -> tuple[Scales, Training]:
    on_gpu = simulator.card is not None and torch.cuda.is_available()
    device = torch.device("cuda", simulator.card.index) if simulator.card and on_gpu else torch.device("cpu")
    contract, network = simulator.contract, Network(as_fp32(simulator.model), device)
    student = Student(groups, scales, device)
    ends = dict(zip(student.parameters, np.linspace(1, _FIRST_SETTLES, len(student.parameters))[::-1], strict=True))
    parts = [
        {"params": [it], "kind": kind, "reader": name} for name in ends for kind, it in student.parameters[name].items()
    ]
    optimizer = torch.optim.Adam(parts, betas=(0.9, 0.99), eps=1e-12, fused=True)
    parameters, start, steps = [it for own in student.parameters.values() for it in own.values()], time.monotonic(), 0
    for pixels in views(samples, contract):
        if (done := max(steps / STEPS, (time.monotonic() - start) / SECONDS)) >= 1:
            break
        simulator.progress("Training, in percent", int(100 * done), 100)
        steps += 1
        for part in optimizer.param_groups:
            if (own := done / ends[part["reader"]]) >= 1:
                student.settle(part["reader"])
            part["lr"] = RATES[part["kind"]] * min(steps / _WARM_UP, 1) * (1 + math.cos(math.pi * own)) / 2
        x = torch.from_numpy(feed(contract, pixels)[contract.input.name]).to(device)
        x, picked = x.float() if x.is_floating_point() else x, dict[ir.Node, Tensor]()
        with torch.no_grad():
            expected = network.run(x, picked)
        with torch.enable_grad():
            optimizer.zero_grad()
            if not (loss := _loss(network.run(x, picked, student.step), expected, contract)).requires_grad:
                break  # all that bears on the results has settled
            loss.backward()
        if torch.nn.utils.get_total_norm([it.grad for it in parameters if it.grad is not None]).isfinite():
            optimizer.step()
    where = str(simulator.card) if on_gpu else "the CPU"
    return student.scales(), Training(steps=steps, seconds=time.monotonic() - start, device=where)


def _loss(found: Sequence[Tensor], expected: Sequence[Tensor], contract: Contract) -> Tensor:
    (boxes, _, scores), (true_boxes, sides, true_scores) = (_objects(it[0], contract) for it in (found, expected))
    weights = torch.maximum(true_scores, scores.detach()).clamp(max=0.25) * 4
    best = weights.amax(-1, keepdim=True)
    total = (weights * _robust(scores.logit(1e-6) - true_scores.logit(1e-6))).sum()
    total = total + (best * _robust(BOX_WEIGHT * (boxes - true_boxes) / (sides + 4))).sum()
    pairs = zip(found[1:], expected[1:], strict=True)
    overall = torch.stack(
        [(ours - theirs).square().mean() / (theirs.var(correction=0) + 1e-6) for ours, theirs in pairs]
    )
    return total / (best.sum() + _FEW_OBJECTS) + _OVERALL * overall.mean()


def _robust(errors: Tensor) -> Tensor:
    return smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=0.25)


def _objects(output: Tensor, contract: Contract) -> tuple[Tensor, Tensor, Tensor]:
    """Each anchor's box, the sides to measure that by, and its scores."""
    if contract.classifies:
        return output[:, :0], output[:, :0], output
    if contract.tensors.all_scores:
        rows = output.mT
        return rows[..., :4], rows[..., 2:4].abs().tile(2), rows[..., 4 : 4 + len(contract.names)]
    return output[..., :4], (output[..., 2:4] - output[..., :2]).abs().tile(2), output[..., 4:5]
