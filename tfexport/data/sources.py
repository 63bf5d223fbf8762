"""What each SOURCE of `predict` means: a file, a folder, a glob, a camera, an address, or a list of those."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from tfexport.core.errors import BadInput
from tfexport.core.files import require_file, user_path
from tfexport.core.images import IMAGE_SUFFIXES, find_files
from tfexport.data.addresses import Address, Device
from tfexport.data.datasets.dataset import written_path
from tfexport.data.datasets.places import listed_names
from tfexport.data.frames import VIDEO_SUFFIXES, Input

_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
_WILDCARD = re.compile(r"[*?[]")
_KINDS = "A source is an image, a video, a folder, a glob, an address, a camera's index such as 0, or a .txt list."
_ACCOUNT = re.compile(r"(\w+:?/+)?[^/\\:]{2,}:[^/\\].*@")  # such a source is not shown
_MOST_AT_ONCE = 256


def find_inputs(sources: Sequence[str], out: Path) -> list[Input]:
    """Earlier results in `out` are no inputs, unless they are named."""
    inputs = list({item.origin: item for source in sources for item in _inputs(source, out)}.values())
    if (count := sum(not isinstance(it.origin, Path) for it in inputs)) > _MOST_AT_ONCE:
        raise BadInput(
            f"{count} cameras and addresses would be open at once, past the limit of {_MOST_AT_ONCE}.",
            "Share them among several runs, or download the files.",
        )
    seen = Counter[str]()
    for index, item in enumerate(inputs):
        if isinstance(origin := item.origin, Address):  # two may differ only in what is not shown
            seen[origin.shown] += 1
            if seen[origin.shown] > 1:
                inputs[index] = Input(replace(origin, number=seen[origin.shown]), item.stem)
    return inputs


def _inputs(source: str, out: Path) -> list[Input]:
    if camera := _camera(source):
        return [camera]
    path = user_path(source)
    if path.suffix.lower() in (".txt", ".streams") and path.is_file():
        found = list(_listed(path, out))
    elif not (found := _files(path, out)) and not path.exists():
        fault = "matches no image or video" if _WILDCARD.search(source) else "does not exist"
        raise BadInput(f"{source} {fault}.", _KINDS)
    if not found:
        raise BadInput(f"{path} has no images or videos.", _KINDS)
    return found


def _camera(source: str) -> Input | None:
    origin: Address | Device
    if "://" in source:
        origin = Address.parse(source)
    elif source.isdecimal() and len(source) < 4 and not Path(source).exists():
        origin = Device(int(source))
    elif source.startswith(("/dev/video", "/dev/v4l/")):
        origin = Device(source)
    elif _ACCOUNT.match(source) and not os.path.exists(source):  # noqa: PTH110
        raise BadInput("a source looks like an address with no scheme.", "Write rtsp://user:password@host/path.")
    else:
        return None
    return Input(origin, PurePath(origin.stem))


def _listed(listing: Path, out: Path) -> Iterator[Input]:
    """Lists are written from their own folder, and from the current one."""
    elsewhere = not listing.parent.samefile(".")
    for number, name in listed_names(listing):
        if camera := _camera(name):
            yield camera
            continue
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
