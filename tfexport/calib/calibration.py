"""The order of the steps: observe, choose ranges, train if asked, measure, and apply remedies if over budget."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tfexport.artifact.quantization import Quantization, Sensitivity, Training
from tfexport.calib import budget, narrowing, qdq, remedies, scales
from tfexport.calib.final_error import Error, FinalError
from tfexport.calib.fusions import coverage
from tfexport.calib.images import Images, spread
from tfexport.calib.layers import Layer
from tfexport.calib.options import QuantizationOptions
from tfexport.calib.patterns import PATTERNS, patterns
from tfexport.calib.recipe import Recipe
from tfexport.calib.region import Region, share_of
from tfexport.calib.simulator import Scales, Simulator
from tfexport.calib.statistics import Observer
from tfexport.core.errors import BadInput, CheckFailed
from tfexport.core.images import Image
from tfexport.core.options import DEFAULT_MAX_LOSS
from tfexport.data.datasets import Sample
from tfexport.data.feed import Batch, batches, pixels_of

_RANKING_IMAGES = 4  # every anchor counts, so a few are enough to rank
_JUDGING_IMAGES = 16
_NAMED = 8


def calibrate(
    simulator: Simulator, region: Region, images: Images, options: QuantizationOptions
) -> tuple[Scales, Quantization]:
    max_loss, contract = DEFAULT_MAX_LOSS if options.max_loss is None else options.max_loss, simulator.contract
    if options.qat and not contract.trained:
        raise BadInput("--qat has nothing to recover in an untrained model.", "Leave it out, or pass a checkpoint.")
    images = replace(images, for_training=options.qat)
    blocks, unseen = _observe(simulator, region, images.blocks)
    recipe, evaluator, training, why_not = Recipe(region, simulator.number_format, blocks), None, None, None
    if not contract.trained:
        why_not, unseen = "the model is untrained", []
    elif len(unseen) == len(contract.names) and not contract.classifies:
        raise BadInput(
            f"the model finds nothing in the calibration images ({sum(map(len, images.blocks))}), at "
            f"{contract.size}. Scales from empty scenes would clip every object.",
            "Calibrate on images that show what it is to find, at its training size. Nothing was written.",
        )
    else:
        recipe = _narrowed(simulator, recipe, images) if simulator.number_format.uniform else recipe
        recipe, training = _trained(simulator, recipe, images) if options.qat else (recipe, None)
        if not (evaluator := budget.LossEvaluator(simulator, images.dataset, _folds(recipe, images))).boxes:
            evaluator, why_not = None, "the model is sure of nothing in the images that it would be measured on"

    first = evaluator.loss({}) if evaluator else None
    over = first is not None and budget.needs_remedies(first, max_loss)
    errors = _each_alone(simulator, recipe, images) if over or options.sensitivity else {}
    applied = _remedies(evaluator, recipe, errors, max_loss) if evaluator and over else {}
    chosen = recipe.scales(applied)
    layers = [it for it in region.layers if it.name in chosen]
    return chosen, Quantization(
        images_found=images.found,
        images_used=len(images.dataset.samples),
        images_calibrated=sum(map(len, images.blocks)),
        max_loss=max_loss,
        loss=evaluator.loss(applied) if evaluator else None,
        not_measured=why_not,
        unseen_classes=tuple(unseen),
        share=share_of(layers),
        layers=tuple(it.name for it in layers),
        coverage=coverage(qdq.quantized(simulator.model, chosen, simulator.number_format).graph),
        training=training,
        returned=tuple(it.name for it in region.layers if it.name not in chosen),
        equalized=tuple(it.name for it in layers if chosen[it.name].gain),
        loss_before_search=first if applied else None,
        sensitivity=_ranking(errors),
    )


def _observe(
    simulator: Simulator, region: Region, blocks: Sequence[Sequence[Sample]]
) -> tuple[scales.Blocks, list[str]]:
    """Each block's statistics, and the classes that the model finds in none of them."""
    sources = list(dict.fromkeys(source for group in region.groups for source in group.sources))
    observer, done = Observer(simulator.model, simulator.contract, sources, simulator.gpu), 0

    def counted(samples: Sequence[Sample]) -> Iterator[Batch]:
        nonlocal done
        for batch in batches(samples, simulator.contract):
            simulator.progress("Calibrating", done, sum(map(len, blocks)))
            done += len(batch.entries)
            yield batch

    observed = [observer.observe(counted(samples), len(samples)) for samples in blocks]
    floor = observer.observe((Batch(pixels, []) for pixels in patterns(simulator.contract)), PATTERNS)
    raised = [{source: replace(it, floor=floor[source].peak) for source, it in block.items()} for block in observed]
    return raised, [name for index, name in enumerate(simulator.contract.names) if index not in observer.classes_found]


def _spread(simulator: Simulator, samples: Sequence[Sample], count: int) -> list[Image]:
    return list(pixels_of(spread(samples, count), simulator.contract))


def _narrowed(simulator: Simulator, recipe: Recipe, images: Images) -> Recipe:
    choosing = spread(images.calibrated, min(narrowing.IMAGES, (len(images.calibrated) + 1) // 2))
    others = [it for it in images.calibrated[::-1] if not any(it is chosen for chosen in choosing)] or choosing
    factors = narrowing.narrow(
        recipe.region.groups,
        [it for it in recipe.region.groups if scales.is_cramped(it, recipe.blocks)],
        lambda group, factor: scales.plain(group, recipe.blocks, recipe.number_format, factor),
        FinalError(simulator, narrowing.with_dusk(list(pixels_of(choosing, simulator.contract)))),
        simulator.progress,
    )
    narrowed = replace(recipe, narrowed=factors)
    widened = replace(recipe, narrowed={group: it for group, it in factors.items() if it > 1})
    if factors == widened.narrowed:
        return widened
    # Clipping is a risk for what the images lack, so it must also pay on images that did not choose it.
    error = FinalError(simulator, _spread(simulator, others, narrowing.IMAGES))
    pays = error.of(narrowed.scales({})).share_of(error.of(widened.scales({}))) < 1
    return narrowed if pays else widened


def _trained(simulator: Simulator, recipe: Recipe, images: Images) -> tuple[Recipe, Training]:
    """The training is kept only if it lowers the error on images that it did not see. Their agreement is too noisy."""
    from tfexport.calib.qat.distillation import distil  # it needs PyTorch

    trained, record = distil(simulator, recipe.region.groups, before := recipe.scales({}), images.calibrated)
    error = FinalError(simulator, _spread(simulator, images.held_out or images.calibrated, _JUDGING_IMAGES))
    left = error.of(trained).share_of(error.of(before))
    record = record.model_copy(update={"error_left": left, "kept": left < 1})
    return replace(recipe, trained=trained) if record.kept else recipe, record


def _folds(recipe: Recipe, images: Images) -> list[budget.Fold]:
    """Images to measure on, with ranges that did not see them. A single image has to serve for both."""
    if images.held_out or len(recipe.blocks) == 1:
        return [budget.Fold(images.held_out or images.blocks[0], recipe)]
    return [
        budget.Fold(samples, replace(recipe, blocks=[*recipe.blocks[:index], *recipe.blocks[index + 1 :]]))
        for index, samples in enumerate(images.blocks)
    ]


def _each_alone(simulator: Simulator, recipe: Recipe, images: Images) -> dict[Layer, Error]:
    """Trained layers make up for each other, so these are the untrained ones."""
    error, layers = FinalError(simulator, _spread(simulator, images.calibrated, _RANKING_IMAGES)), recipe.region.layers
    untrained, errors = replace(recipe, trained={}).scales({}), {}
    for done, layer in enumerate(layers):
        simulator.progress("Measuring each layer's sensitivity", done, len(layers))
        errors[layer] = error.of({layer.name: untrained[layer.name]})
    return errors


def _ranking(errors: dict[Layer, Error]) -> tuple[Sensitivity, ...]:
    found = (Sensitivity(layer=it.name, share=it.share, error=math.sqrt(error.overall)) for it, error in errors.items())
    return tuple(sorted(found, key=lambda it: -it.error))


def _remedies(
    evaluator: budget.LossEvaluator, recipe: Recipe, errors: dict[Layer, Error], max_loss: float
) -> remedies.Remedies:
    region, whole = recipe.region, Error(*map(math.fsum, zip(*errors.values(), strict=True)))
    shares = {group: sum(errors[it].share_of(whole) for it in group.layers) for group in region.groups}
    order = list(remedies.in_order(region, shares, {it: recipe.left_by_equalizing(it) for it in region.groups}))
    if (found := budget.fewest_remedies(evaluator, order, max_loss)) is not None:
        return found
    if not budget.clearly_over(evaluator.loss({}), max_loss):
        return {}
    most = order[-1] if order else {}
    share = share_of([it for it in region.layers if it.name in recipe.scales(most)])
    worst = ", ".join(f"{it.layer} ({it.error:.1%})" for it in _ranking(errors)[:_NAMED])
    raise CheckFailed(
        f"no choice of layers meets --max-loss {max_loss:g}. Even with only {share:.0%} of the multiply-adds "
        f"quantized, {budget.describe(evaluator.loss(most))}.\nThe most sensitive layers, by output error: {worst}.",
        "Raise --max-loss, calibrate on more images, or use --fp16. Nothing was written.",
    )
