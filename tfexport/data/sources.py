"""What each SOURCE of `predict` means: a file, a folder, a glob, a list of those, or a camera."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from tfexport.core.errors import BadInput
from tfexport.core.files import require_file, user_path
from tfexport.core.images import IMAGE_SUFFIXES, find_files
from tfexport.data.datasets.dataset import written_path
from tfexport.data.datasets.places import listed_names
from tfexport.data.frames import VIDEO_SUFFIXES, Input

_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
_WILDCARD = re.compile(r"[*?[]")
_KINDS = "A source is an image, a video, a folder, a glob or a .txt list of them, or a camera's index such as 0."


def find_inputs(sources: Sequence[str], out: Path) -> list[Input]:
    """Earlier results in `out` are no inputs, unless they are named."""
    return list({item.origin: item for source in sources for item in _inputs(source, out)}.values())


def _inputs(source: str, out: Path) -> list[Input]:
    _refuse_address(source)
    path = user_path(source)
    if source.isdecimal() and len(source) < 4 and not path.exists():
        return [Input(int(source), PurePath(f"camera{source}"))]
    if path.suffix.lower() == ".txt" and path.is_file():
        found = list(_listed(path, out))
    elif not (found := _files(path, out)) and not path.exists():
        fault = "matches no image or video" if _WILDCARD.search(source) else "does not exist"
        raise BadInput(f"{source} {fault}.", _KINDS)
    if not found:
        raise BadInput(f"{path} has no images or videos.", _KINDS)
    return found


def _refuse_address(source: str) -> None:
    if "://" in source:  # it is not shown, since it may hold a password
        raise BadInput(f"this {source.partition(':')[0]} address is not a source.", _KINDS)


def _listed(listing: Path, out: Path) -> Iterator[Input]:
    """Lists are written from their own folder, and from the current one."""
    elsewhere = not listing.parent.samefile(".")
    for number, name in listed_names(listing):
        _refuse_address(name)
        where, path = f"{listing}, line {number}", written_path(name)
        beside, here = (
            _files(path, out, listing.parent),
            _files(path, out) if elsewhere and not path.is_absolute() else [],
        )
        if not (beside or here):
            raise BadInput(f"{where}: there is no image or video {name[:200]}.", "List one source on each line.")
        if beside and here and not Path(beside[0].source).samefile(here[0].source):
            raise BadInput(
                f"{where}: {name[:200]} is both beside the list and in the current folder.",
                "Write whole paths in the list, or run from its folder.",
            )
        yield from beside or here


def _files(written: Path, out: Path, root: Path = Path()) -> list[Input]:
    """A name that exists is never taken for a glob."""
    if not os.path.exists(path := root / written):  # noqa: PTH110 - pathlib raises on a name that is too long
        path, files = _matches(root, written, out) if _WILDCARD.search(str(written)) else (path, [])
    elif path.is_dir():
        files = find_files(path, _SUFFIXES, skip=out)
    else:
        require_file(path)
        return [Input(path, PurePath(path.stem))]
    return [Input(file, _stem(file.relative_to(path))) for file in files]


def _matches(root: Path, pattern: Path, out: Path) -> tuple[Path, list[Path]]:
    """The folder in which the wildcards begin, and the files."""
    *folders, name = pattern.parts
    while folders and os.path.isdir(root / folders[0]):  # noqa: PTH112
        root /= folders.pop(0)
    names = glob.glob(str(Path(*folders, name)), root_dir=root, recursive=True)  # noqa: PTH207 - it skips hidden files
    files = [it for it in map(root.joinpath, sorted(names)) if it.suffix.lower() in _SUFFIXES and it.is_file()]
    if not root.resolve().is_relative_to(results := out.resolve()):
        files = [it for it in files if not it.resolve().is_relative_to(results)]
    return root, files


def _stem(name: PurePath) -> PurePath:
    """A glob may lead upwards, but its results stay in their folder."""
    return PurePath(*(part for part in name.with_suffix("").parts if part != ".."))
