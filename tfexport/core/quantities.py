"""Times and sizes as users type them."""

import math
import re
from collections.abc import Mapping

from tfexport.core.errors import BadInput

_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {letter + end: 2**power for letter, power in (("k", 10), ("m", 20), ("g", 30)) for end in ("", "b", "ib")}
_MOST_BYTES = 2**38


def seconds(value: str | float, option: str, usual: str, example: str) -> float:
    """A bare number is in the `usual` unit."""
    return _positive(value, _SECONDS, usual, math.inf, f"{option} is {value!r}.", f"Write a time, such as {example}.")


def size_in_bytes(value: str | float, option: str) -> int:
    """A bare number is in GiB, as in Ultralytics."""
    remedy = "Write a size up to 256GiB, such as 512MiB or 2GiB."
    return math.ceil(_positive(value, _BYTES, "g", _MOST_BYTES, f"{option} is {value!r}.", remedy))


def _positive(
    value: str | float, units: Mapping[str, float], usual: str, most: float, cause: str, remedy: str
) -> float:
    match = re.fullmatch(r"(\d{1,12}\.?\d*|\.\d+)\s*([a-z]*)", str(value).strip().lower())
    if not (match and 0 < (amount := float(match[1]) * units.get(match[2] or usual, 0)) <= most):
        raise BadInput(cause, remedy)
    return amount
