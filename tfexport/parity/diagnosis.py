"""Why a check failed, in the terms of the original model."""

import shlex
from collections.abc import Mapping

from tfexport.artifact.contract import Contract
from tfexport.artifact.manifest import Check
from tfexport.core.images import Image
from tfexport.graph.editing import Array
from tfexport.models.original import Original
from tfexport.parity.divergence import first_divergent


def diagnose(
    check: Check, model: Original, contract: Contract, image: Image, output: Array, errors: Mapping[str, float]
) -> Check:
    """`output` is the artifact's for `image`; `errors` are its graph's for each module, if the graph is at hand."""
    if "signal" in [measure.name for measure in check.failures] and not check["non-finite values"]:
        cause = (
            "The reference's own outputs hardly vary, so matching them proves nothing. "
            "Use a trained checkpoint, and images that are not blank."
        )
        return check.model_copy(update={"cause": cause})
    module = first_divergent(errors, contract.precision)
    sentences = [model.explain(contract, image, output)]
    if module:
        sentences.append(
            f"The first module to diverge is {module}, by {errors[module]:.{1 if errors[module] > 0.01 else 2}%}."
        )
        if contract.precision == "fp16" and not sentences[0]:
            sentences.append(f"If its numbers need FP32, build with --keep-float {shlex.quote(module)}.")
    elif errors:
        module = model.head_name
        sentences.append(
            f"Every module of the ONNX graph matches up to the decoding in {module}."
            if sentences[0]
            else f"Every module of the ONNX graph matches, so the fault is in the decoding in {module} "
            f"or in the backend's arithmetic{'' if contract.precision == 'fp32' else ': try --fp32'}."
        )
    return check.model_copy(update={"cause": " ".join(filter(None, sentences)) or None, "module": module})
