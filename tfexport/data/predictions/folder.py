"""A folder of predictions: whose turn it is, what may be replaced, and how each result gets in whole."""

import contextlib
import hashlib
import io
import itertools
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from tfexport.core.errors import BadInput
from tfexport.core.files import replacing, writing
from tfexport.core.interrupts import uninterrupted
from tfexport.core.progress import Progress
from tfexport.data.frames import Input, with_distinct_stems
from tfexport.data.predictions.earlier import find, identity, recorded, recorded_lines
from tfexport.data.predictions.names import LINES, stem_of
from tfexport.data.predictions.record import RECORD, FolderRecord, Written, entry, last_entry, read_record
from tfexport.data.predictions.unrecorded import unrecorded

_LOCK = ".tfexport.predictions.lock"
_DRAFT = ".tfexport-prediction"
_POLL_SECONDS = 0.2


class Draft(NamedTuple):
    path: Path
    sha256: str


@contextlib.contextmanager
def taking_turn(
    path: Path, inputs: Sequence[Input], append: bool, began: float, progress: Progress
) -> Iterator["Folder"]:
    """The folder, for this run alone. `began` is when the command did."""
    lock = FileLock(path / _LOCK)
    with contextlib.ExitStack() as held:
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            while not lock.is_locked:
                try:
                    held.enter_context(lock.acquire(timeout=_POLL_SECONDS))
                except Timeout:
                    progress(f"Waiting for another run in {path}; another --out folder needs no wait")
            folder = Folder(path, inputs, append, began)
        held.callback(folder.close)
        yield folder


class Folder:
    """Nothing in it changes until the first result is added. The earlier predictions then go, all at once."""

    def __init__(self, path: Path, inputs: Sequence[Input], append: bool, began: float) -> None:
        self.path = path
        self.set_aside: Path | None = None  # where predictions that had no record were moved
        self._hash = hashlib.sha256()  # of detections.jsonl so far
        self._logs: tuple[io.FileIO, io.FileIO] | None = None  # the record and detections.jsonl
        self._drafts: dict[str, Path] = {}
        self._remove_drafts()

        record = read_record(path)
        self._had_record, self._record = record is not None, record or FolderRecord()
        # A run that was still going when this one began is no earlier run, so its results stay.
        appends = append or began < (self._record.ended or 0) <= time.time()
        # What a camera showed cannot be read again, and two addresses may differ only in a hidden token.
        again, before = {item.source for item in inputs if isinstance(item.origin, Path)}, self._record.sources
        self._kept = {source: it for source, it in before.items() if appends and source not in again}
        taken = [it.stem for it in self._kept.values()]
        taken += [stem_of(name) for it in inputs if it.source in self._kept for name in self._kept[it.source].sha256]
        self.inputs = with_distinct_stems(inputs, taken)

        self._outgoing = dict(recorded(path, (it for source, it in before.items() if source not in self._kept)))
        self._lines_before = recorded_lines(path, self._record)
        others = [LINES] * bool(self._lines_before) if record else unrecorded(path, inputs)
        self._outgoing |= {name: found for name in others if (found := find(path / name))}
        if self._outgoing:  # a prediction that serves as a source must stay
            files = (item.origin for item in inputs if isinstance(item.origin, Path))
            sources = {identity(it.resolve() if it.is_symlink() else it) for it in files}
            self._outgoing = {name: it for name, it in self._outgoing.items() if it.identity not in sources}

    def claim(self, names: Iterable[str]) -> None:
        """Refuse, before any work, if anything but earlier predictions is in the way."""
        paths = {name: self.path / name for name in (LINES, *names) if name not in self._outgoing}
        # Where the file system ignores case, one file has several names.
        outgoing = {(name.casefold(), it.identity) for name, it in self._outgoing.items()}
        theirs = [
            it for name, it in paths.items() if os.path.lexists(it) and (name.casefold(), identity(it)) not in outgoing
        ]
        theirs += sorted(it for it in _folders_of(self.path, paths) if os.path.lexists(it) and not it.is_dir())
        if theirs:
            raise self._refusal(theirs)

    def draft(self, suffix: str) -> Path:
        """Where to write a file before it is added."""
        if suffix not in self._drafts:
            self._drafts[suffix] = self.path / f"{_DRAFT}{suffix}"
        return self._drafts[suffix]

    def add(self, item: Input, drafts: Mapping[str, Draft], line: bytes = b"") -> None:
        """Give finished drafts their names, with their line in detections.jsonl."""
        if self._logs is None:
            self._clear()
            self._logs = io.FileIO(self.path / RECORD, "a"), io.FileIO(self.path / LINES, "a")
        paths = {self.path / name: draft.path for name, draft in drafts.items()}
        if theirs := list(filter(os.path.lexists, paths)):  # made or edited since the run began
            raise self._refusal(theirs)
        (record, lines), after = self._logs, self._hash.copy()
        after.update(line)
        written = Written(item.stem.as_posix(), {name: draft.sha256 for name, draft in drafts.items()})
        _append(record, entry(item.source, written, after.hexdigest()))
        _append(lines, line)
        self._hash = after
        for path, draft in paths.items():
            _move(draft, path)

    @uninterrupted()
    def close(self) -> None:
        with writing(self.path):
            self._remove_drafts()
            if self._logs:
                with self._logs[0] as record, self._logs[1]:
                    _append(record, last_entry(self._hash.hexdigest(), time.time()))

    def _clear(self) -> None:
        """The record vouches for the old files and the new until the old are gone, so a kill may come at any step."""
        still_ours = [name for name, it in self._outgoing.items() if identity(it.path) == it.identity]
        if LINES not in still_ours and os.path.lexists(self.path / LINES):
            raise self._refusal([self.path / LINES])
        if not self._had_record:
            self._move_aside(still_ours)
            still_ours = []
        self._hash = hashlib.sha256()
        with replacing(self.path / LINES, self.draft(".jsonl")) as lines, lines.open("wb") as file:
            for line in self._kept_lines() if self._kept and LINES in still_ours else ():
                file.write(line)
                self._hash.update(line)
            self._store(self._record.sources, self._lines_before)
        for name in still_ours:
            if name != LINES:
                self._outgoing[name].path.unlink(missing_ok=True)
        self._remove_empty_folders(still_ours)
        self._store(self._kept)

    def _kept_lines(self) -> Iterator[bytes]:
        with (self.path / LINES).open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n") and json.loads(line)["source"] in self._kept)

    def _store(self, sources: dict[str, Written], lines_before: str | None = None) -> None:
        record = FolderRecord(sources)
        record.lines.extend(filter(None, [lines_before, self._hash.hexdigest()]))
        with replacing(self.path / RECORD, self.draft(".record")) as draft:
            draft.write_bytes(b"".join(record.encoded()))

    def _move_aside(self, names: Sequence[str]) -> None:
        if not names:
            return
        places = (self.path / f"earlier-predictions-{number}" for number in itertools.count(1))
        self.set_aside = next(place for place in places if not os.path.lexists(place))
        for name in names:
            _move(self.path / name, self.set_aside / name)
        self._remove_empty_folders(names)

    def _remove_empty_folders(self, names: Iterable[str]) -> None:
        for folder in sorted(_folders_of(self.path, names), reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _remove_drafts(self) -> None:
        # Drafts exist only under the lock, so its holder finds none that another run still needs.
        for draft in self.path.glob(f"{_DRAFT}.*"):
            draft.unlink()

    def _refusal(self, theirs: Sequence[Path]) -> BadInput:
        more = f" and {len(theirs) - 1} more" if len(theirs) > 1 else ""
        return BadInput(
            f"predictions would overwrite {theirs[0]}{more}. "
            "Only files that tfexport recorded as its own, and that are neither edited nor a source, are replaced.",
            "Choose another --out folder, or move away what is in the way.",
        )


def _folders_of(root: Path, names: Iterable[str]) -> set[Path]:
    inside = {name.rpartition("/")[0] for name in names} - {""}
    return {root / folder for it in inside for folder in (Path(it), *Path(it).parents[:-1])}


def _move(source: Path, target: Path) -> None:
    try:
        source.rename(target)
    except OSError:  # its folder is new, or is a link to another disk
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, target)


def _append(file: io.FileIO, line: bytes) -> None:
    end = file.tell()
    try:
        while line:
            line = line[file.write(line) :]
    except OSError:
        file.truncate(end)  # a full disk leaves whole lines
        file.seek(end)
        raise
