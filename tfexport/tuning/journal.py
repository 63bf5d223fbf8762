"""What a search has measured and built so far. A search that is run again replays it, and so resumes."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfexport.core.files import digest, read_bytes, replacing


class Journal:
    """Each entry is a file that appears whole or not at all."""

    def __init__(self, out: Path, inputs: object) -> None:
        """`inputs` stands for all that the measurements depend on."""
        self.folder = out / f".tfexport-tune-{_name(inputs)}"
        self.resumed = self.folder.exists()

    def path(self, key: object) -> Path:
        return self.folder / _name(key)

    def write(self, key: object, data: bytes) -> None:
        with replacing(self.path(key)) as draft:
            draft.write_bytes(data)

    def data(self, key: object, make: Callable[[], bytes]) -> bytes:
        if not self.path(key).exists():
            self.write(key, make())
        return read_bytes(self.path(key))

    def value(self, key: object, measure: Callable[[], Any]) -> Any:
        return json.loads(self.data(key, lambda: json.dumps(measure()).encode()))

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _name(key: object) -> str:
    return digest(ascii(key).encode())[:16]
