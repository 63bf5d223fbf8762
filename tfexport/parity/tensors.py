"""How far raw outputs are from the reference's, anchor by anchor. It needs no detections."""

import numpy as np
from numpy.typing import NDArray

from tfexport.artifact.contract import Contract
from tfexport.artifact.foreign import ForeignContract
from tfexport.parity import overlap
from tfexport.runtime.layouts import Prediction

Output = NDArray[np.float32]  # one image's candidates

NOMINAL_CELL = 8  # pixels, where there is no grid
_CELLS_ACROSS = 20  # for queries, whose boxes are fractions of the input: as many as in YOLO's coarsest level at 640
_BEST_ANCHORS = 100
_TIE = 0.97
_SAME_ROW = 0.5  # IoU
_UNDISTURBED = 0.75  # of the queries
_FAINTEST_IN_FP16 = float(np.log(np.finfo(np.float16).smallest_normal))
_LEAST_SPREAD = 0.25  # FP16 alone rounds a logit of -10 by 0.004, however little the logits vary


def finite(output: Output) -> Output:
    return output if np.isfinite(output).all() else np.nan_to_num(output, posinf=0, neginf=0)


def logits(output: Output) -> NDArray[np.float64]:
    scores = np.clip(output[:, 4].astype(np.float64), 1e-30, 1 - 1e-4)  # FP32 cannot resolve scores nearer 1
    return np.log(scores / (1 - scores))


def best_anchors(output: Output) -> NDArray[np.intp]:
    return np.argpartition(-output[:, 4], min(_BEST_ANCHORS, len(output)) - 1)[:_BEST_ANCHORS]


def _typical(errors: NDArray[np.float32], scores: NDArray[np.float64]) -> float:
    """The 95th percentile of the best anchors, or the upper quartile of all.

    The boxes of background anchors were never trained, and rounding throws a few of them far.
    """
    count = max(len(scores) // 20, 1)
    best = np.argpartition(-scores, count - 1)[:count]
    return float(max(np.quantile(errors[best], 0.95), np.quantile(errors, 0.75)))


class TensorErrors:
    """Running statistics. Each level counts separately, or a fault in the coarsest would be averaged away."""

    def __init__(self, contract: Contract) -> None:
        cell = max(contract.height, contract.width) / _CELLS_ACROSS
        self._levels = [(level.anchors, float(level.stride)) for level in contract.levels] or [(slice(None), cell)]
        self._top_k, self._unshared, self._images = contract.head.top_k, 0, 0
        # Our graphs decode in FP32. Those of Ultralytics do not, and FP16 loses the background's faint scores.
        self._faintest = (
            _FAINTEST_IN_FP16 if isinstance(contract, ForeignContract) and contract.precision != "fp32" else -np.inf
        )
        self._squared_error = np.zeros(len(self._levels))
        self._box_error = np.zeros(len(self._levels))
        self._variance = 0.0
        self._first: NDArray[np.float64] | None = None
        self._other_class = self._best = 0
        self.non_finite = 0
        self.box_pixels = self._variation = 0.0
        self._score_errors: list[float] = []

    def add(self, predicted: Prediction, candidate: Output) -> float:
        """Count one image, and return its mean logit error."""
        reference = predicted.candidates
        self.non_finite += sum(it.size - int(np.count_nonzero(np.isfinite(it))) for it in (reference, candidate))
        reference, candidate = finite(reference), finite(candidate)
        if self._top_k:
            candidate = self._of_shared_rows(reference, candidate)
        expected = logits(reference)
        logit_error = np.maximum(logits(candidate), self._faintest) - np.maximum(expected, self._faintest)
        box_error = np.abs(candidate[:, :4] - reference[:, :4]).max(axis=1)
        for index, (level, stride) in enumerate(self._levels):
            self._squared_error[index] += self._mean_square(logit_error[level])
            self._variance += float(expected[level].var()) * len(expected[level]) / len(expected)
            self._box_error[index] += _typical(box_error[level], expected[level]) / stride
        best = best_anchors(reference)
        self.box_pixels = max(self.box_pixels, float(box_error[best].max()))
        self._score_errors.append(float(np.abs(candidate[:, 4] - reference[:, 4]).max()))
        changed = best[candidate[best, 5] != reference[best, 5]]
        if predicted.scores is not None:
            changed = changed[predicted.score_of(changed, candidate[changed, 5]) < _TIE * reference[changed, 4]]
        self._other_class += len(changed)
        self._best += len(best)
        self._first = expected if self._first is None else self._first
        self._variation = max(self._variation, float(np.abs(expected - self._first).max()))
        self._images += 1
        return float(np.abs(logit_error).mean())

    def _of_shared_rows(self, reference: Output, candidate: Output) -> Output:
        """A row that only one side picked has nothing to be compared with. It is counted, and then has no error."""
        boxes = (it[:, :4] + overlap.MARGIN for it in (reference, candidate))
        shared = (overlap.iou(*boxes) >= _SAME_ROW) & (reference[:, 5] == candidate[:, 5])
        best = best_anchors(reference)
        self._unshared += int(np.count_nonzero(~shared[best]))
        return np.where(shared[:, None], candidate, reference)

    def _mean_square(self, errors: NDArray[np.float64]) -> float:
        """Queries attend to each other, so one that is swapped moves the scores of its neighbours a long way."""
        squares = errors**2
        return float(np.mean(squares.clip(max=np.quantile(squares, _UNDISTURBED)) if self._top_k else squares))

    @property
    def unshared(self) -> float:
        """The share of the reference's best rows that the candidate's top-k did not pick."""
        return self._unshared / self._best

    def signal(self, varied_inputs: bool) -> float:
        """How much the reference's logits vary over anchors and, if the images differ, between them."""
        return min(self.spread, self._variation) if varied_inputs else self.spread

    @property
    def spread(self) -> float:
        """The standard deviation of the reference's logits within a level."""
        return float(np.sqrt(self._variance / self._images))

    @property
    def score(self) -> float:
        """The largest error, but for one image in a hundred. Among thousands, rounding always hits some anchor."""
        return float(np.quantile(self._score_errors, 0.99, method="higher"))

    @property
    def box_cells(self) -> float:
        """The worst level's box error in grid cells, averaged over the images."""
        return float(self._box_error.max()) / self._images

    @property
    def logit(self) -> float:
        """The worst level's RMS error, relative to the spread."""
        return float(np.sqrt(self._squared_error.max() / self._images)) / max(self.spread, _LEAST_SPREAD)

    @property
    def other_class(self) -> float:
        """The share of the reference's best anchors that get another class, and not one that it nearly ties with."""
        return self._other_class / self._best
