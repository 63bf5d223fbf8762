"""Which of several forks or files a model was trained with."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tfexport.core.errors import BadInput
from tfexport.core.options import LoadOptions
from tfexport.models.code.results import same
from tfexport.models.yolo.checkouts import open_checkout
from tfexport.models.yolo.imports import meant_for, split_checkouts
from tfexport.models.yolo.user_code import Code

if TYPE_CHECKING:
    from tfexport.models.yolo.model import YoloModel


def with_its_code(
    open_with: Callable[[Code], "YoloModel"],
    path: Path,
    options: LoadOptions,
    classes: Collection[str],
    version: object = None,
) -> "YoloModel":
    """Among other models, a checkout may be there for one of those, so the installed release is tried too."""
    imports, paired = meant_for(path, options.imports)
    roots, files = split_checkouts(imports)
    checkouts = [*map(open_checkout, roots), *[None] * (not roots or (options.among_others and not paired))]
    models, errors = list["YoloModel"](), list[tuple[bool, BadInput]]()
    for checkout in checkouts:
        try:
            codes = list(_orders(Code.of(files, checkout), classes))
        except BadInput as error:
            codes, errors = [], [*errors, (False, error)]
        for code in codes:
            try:
                with code.active():
                    models.append(open_with(code))
            except BadInput as error:
                errors.append((_holds(code, path) or code.version == version, error))
    if not models:
        raise max(errors, key=lambda it: it[0])[1]

    def evidence(model: "YoloModel") -> tuple[object, ...]:
        code, trial = model.code, model.trial
        # A checkpoint of another release was not written by the fork. YOLOv5's record none.
        by_version = (code.version == version, code.version != version and not code.checkout)
        by_version = by_version if version else (bool(code.checkout), False)
        return _holds(code, path), bool(trial), -len(trial.unread if trial else ()), by_version

    best = max(models, key=evidence)
    for rival in models:
        if rival is not best and evidence(rival) == evidence(best) and not _answer_alike(best, rival):
            raise BadInput(
                f"{path} runs both with {best.code.title} and with {rival.code.title}, and gives different results.",
                "Give each model that needs code its own: --import MODEL=FOLDER_OR_FILE.",
            )
    return best


def _orders(code: Code, classes: Collection[str]) -> Iterator[Code]:
    """Of two files that define a class, the first wins. So each is first once, where that makes a difference."""
    seen = set()
    for first in code.imports or [None]:
        ordered = replace(code, imports=tuple(sorted(code.imports, key=lambda it: it is not first)))
        if (found := tuple(map(ordered.find, classes))) not in seen:
            seen.add(found)
            yield ordered


def _holds(code: Code, path: Path) -> bool:
    """Training writes its runs into the folder of the code."""
    return bool(code.checkout and path.resolve().is_relative_to(code.checkout.folder.path))


def _answer_alike(one: "YoloModel", other: "YoloModel") -> bool:
    if not (one.trial and other.trial):
        return True  # neither runs, which the build will explain
    return same(one.answer(one.trial.image), other.answer(one.trial.image))
