"""The command's flags, made from the keywords of the Python API."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import typer
from typer.core import TyperCommand

from tfexport.core import keywords
from tfexport.core.errors import BadInput
from tfexport.core.keywords import Flag
from tfexport.core.options import StrPath

_ORDER = (
    keywords.GOAL,
    keywords.SHAPE,
    keywords.PRECISION,
    keywords.GRAPH,
    "NMS",
    keywords.ENGINE,
    keywords.INPUTS,
    keywords.TILES,
    "Timing",
)
_MODELS = (
    "A .pt checkpoint, a model .yaml, a Transformers folder, an .onnx file from Ultralytics or from `export`, "
    "or an untrained yolo11{n,s,m,l,x}, plain or with -tf or -tf-p5."
)

Model = Annotated[str, typer.Argument(help=_MODELS)]
Artifact = Annotated[Path, typer.Argument(help="An .engine or .onnx file, from `tfexport build` or from Ultralytics.")]
_REPORT = "Write a .md, .xml (JUnit), .html or .json report. Repeatable."
Reports = Annotated[list[Path] | None, typer.Option("--report", help=_REPORT, rich_help_panel=keywords.OUTPUT)]
_JSON = "Print one JSON document on stdout."
Json = Annotated[bool, typer.Option("--json", help=_JSON, rich_help_panel=keywords.OUTPUT)]


class GroupedCommand(TyperCommand):
    """Its help has a section for each group of options."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        titles = ("Arguments", *_ORDER, keywords.OUTPUT, "Options")
        sections: dict[str, list[tuple[str, str]]] = defaultdict(list, {title: [] for title in titles})
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                plain = "Arguments" if parameter.param_type_name == "argument" else "Options"
                flag = row[0].replace("list[str]", "str").replace("list[Path]", "path")  # its help says that it repeats
                sections[getattr(parameter, "rich_help_panel", None) or plain].append((flag, row[1]))
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


class Flags:
    """As a decorator, it gives a command with `**given` a flag for each keyword. `read` turns those back."""

    def __init__(self, group: type, only: Iterable[str] | None = None) -> None:
        hints = get_type_hints(group, include_extras=True)
        flagged = {name: get_args(hints[name]) for name in only or hints if get_origin(hints[name]) is Annotated}
        self._keywords: dict[str, tuple[Any, Flag]] = {name: (it[0], it[1]) for name, it in flagged.items()}

    def __call__(self, command: Callable[..., None]) -> Callable[..., None]:
        *fixed, _ = inspect.signature(command).parameters.values()
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for keyword, (kind, flag) in self._keywords.items()
            for name, annotation in _options(keyword, kind, flag)
        ]
        vars(command)["__signature__"] = inspect.Signature([*fixed, *added])
        command.__annotations__ = {it.name: it.annotation for it in (*fixed, *added)}
        return command

    def read(self, given: dict[str, Any]) -> Any:
        """The keywords that were given."""
        values = {name: _value(name, kind, flag, given) for name, (kind, flag) in self._keywords.items()}
        return {name: it for name, it in values.items() if it is not None and it != []}


def _options(keyword: str, kind: Any, flag: Flag) -> Iterator[tuple[str, Any]]:
    shown: dict[str, Any] = {"rich_help_panel": flag.group, "show_default": False}
    for value, text in flag.switches.items():
        yield value, Annotated[bool | None, typer.Option(f"--{value}", help=text, **shown)]
    if not flag.switches:
        option = typer.Option(
            flag.name or f"--{keyword.replace('_', '-')}", help=flag.help, metavar=flag.metavar, **shown
        )
        yield keyword, Annotated[_word_type(kind) | None, option]


def _word_type(kind: Any) -> Any:
    """What the command line parses. The API reads sizes, devices and choices from text, and checks them itself."""
    members = [it for it in get_args(kind) if it is not type(None)]
    if _repeats(kind):
        return list[str]
    if members == list(get_args(StrPath)):
        return Path
    simple = members[0] in (bool, int, float) or get_origin(members[0]) is tuple
    return members[0] if len(members) == 1 and simple else str


def _repeats(kind: Any) -> bool:
    members = [get_origin(it) for it in get_args(kind)]
    return members[0] is Sequence or Iterable in members


def _value(keyword: str, kind: Any, flag: Flag, given: dict[str, Any]) -> Any:
    if flag.switches:
        chosen = [value for value in flag.switches if given[value]]
        if len(chosen) > 1 and not _repeats(kind):
            raise BadInput(f"--{chosen[0]} and --{chosen[1]} exclude each other.", "Pass one of them.")
        return chosen if _repeats(kind) else next(iter(chosen), None)
    if not flag.commas:
        return given[keyword]
    parts = [part.strip() for word in given[keyword] or () for part in word.split(",")]
    return [int(part) if part.isdecimal() else part for part in parts]
