"""The modules that a user names with --import."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from tfexport.errors import BadInput, summary


def import_all(names: Sequence[str]) -> list[ModuleType]:
    return [_import(name) for name in names]


def _import(name: str) -> ModuleType:
    path = Path(name)
    is_file = path.suffix == ".py"
    folder = str((path.parent if is_file else Path()).resolve())
    sys.path.insert(0, folder)  # as when Python runs it: its neighbours can be imported
    try:
        return _import_file(path) if is_file else importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise BadInput(
            f"--import {name} failed: {type(error).__name__}: {summary(error)}",
            "Give a .py file or a module name that Python can import by itself.",
        ) from error
    finally:
        sys.path.remove(folder)


def _import_file(path: Path) -> ModuleType:
    # Inside Ultralytics' package, relative imports work in a file copied from a patched Ultralytics.
    name = f"ultralytics.nn.modules._imported_{path.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def find(pickled_name: str, modules: Sequence[ModuleType]) -> Any:
    """What the user's modules offer for a pickled name, whichever module it was pickled from."""
    home, _, short = pickled_name.rpartition(".")
    roots = {module.__name__ for module in modules}

    def is_theirs(name: str) -> bool:
        return any(name == root or name.startswith(f"{root}.") for root in roots)

    for module in (sys.modules.get(home) if is_theirs(home) else None, *modules):
        found = getattr(module, short, None)
        is_layer = isinstance(found, type) and issubclass(found, nn.Module)
        # A name that their file merely imports, such as os.system, is not theirs to vouch for.
        if is_layer or is_theirs(getattr(found, "__module__", None) or ""):
            return found
    return None
