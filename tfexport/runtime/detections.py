"""What a detector finds in one frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Detections:
    """Boxes in the frame's own pixels, best first."""

    xyxy: NDArray[np.float32]
    confidence: NDArray[np.float32]
    class_id: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, kept: Any) -> "Detections":
        """Those chosen by a slice, a mask or a list of positions."""
        return Detections(self.xyxy[kept], self.confidence[kept], self.class_id[kept])

    def above(self, confidence: float) -> "Detections":
        return self[self.confidence >= confidence]

    def as_dicts(self, names: Sequence[str]) -> list[dict[str, Any]]:
        """One mapping for each detection, ready for JSON."""
        rows = zip(
            self.xyxy.astype(float).round(2).tolist(), self.confidence.tolist(), self.class_id.tolist(), strict=True
        )
        return [
            {"name": names[class_id], "class_id": class_id, "confidence": round(confidence, 5), "xyxy": xyxy}
            for xyxy, confidence, class_id in rows
        ]
