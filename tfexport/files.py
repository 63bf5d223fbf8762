"""Reading, hashing and replacing files."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from tfexport.errors import BadInput, summary

StrPath = str | os.PathLike[str]


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from error


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from error


def read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    try:
        content = yaml.safe_load(read_bytes(path))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or summary(error)
        raise BadInput(
            f"{path}{where} is not valid YAML: {problem}.", "Correct it, indent with spaces and save as UTF-8."
        ) from error
    if not isinstance(content, dict):
        raise BadInput(f"{path} holds no YAML mapping.", "Write it as `key: value` lines.")
    return content


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write at `path` into an error for the user."""
    try:
        yield
    except OSError as error:
        raise BadInput(
            f"cannot write to {path}: {error.strerror}.", "Choose a folder that you can write to, with free space."
        ) from error


def write_synced(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds."""
    draft = path.with_name(f".{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _cache_path(name: str) -> Path:
    return Path(os.environ.get("TFEXPORT_CACHE") or platformdirs.user_cache_dir("tfexport")) / name


def read_cache(name: str) -> bytes:
    """A cache entry, or nothing. Caches only save time, so their faults never fail a job."""
    try:
        return _cache_path(name).read_bytes()
    except OSError:
        return b""


def write_cache(name: str, data: bytes) -> None:
    with contextlib.suppress(BadInput), replacing(_cache_path(name)) as draft:
        write_synced(draft, data)
