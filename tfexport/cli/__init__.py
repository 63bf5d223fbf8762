"""The `tfexport` command: parsing, printing and exit codes."""

import gc
import os
from typing import Annotated

import typer

from tfexport import __version__
from tfexport.cli import bench, build, inspect, package, predict, train, tune, verify
from tfexport.cli.flags import GroupedCommand
from tfexport.core.options import MAX_FRAME_SIDE

app = typer.Typer(
    help="YOLO detectors to checked ONNX files and TensorRT engines. "
    "Exit codes: 0 done, 1 a check failed, 2 bad input, 3 a GPU, a package or memory is missing.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    build.build,
    build.export,
    predict.predict,
    verify.verify,
    bench.bench,
    tune.tune,
    inspect.inspect,
    package.package,
    train.train,
):
    app.command(cls=GroupedCommand)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tfexport {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    # Each failure of theirs is reported once, in our words.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(MAX_FRAME_SIDE**2))
    try:
        app(prog_name="tfexport")
    finally:
        gc.freeze()  # or Python spends its last second scanning PyTorch for garbage
