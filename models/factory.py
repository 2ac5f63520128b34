"""A user's `file.py:factory`, which returns `(fn, args)`."""

import importlib.util
import sys
from pathlib import Path

from ..errors import ShardplanError, create_unknown_name_error
from ..executor import Parallelized
from ..frontends.signature import Function
from .model import Model
from .seeding import fill_shapes


def load_factory_model(path: Path, name: str) -> Model:
    """An `fn` from `shardplan.parallelize` keeps its static, donated and pinned arguments."""
    spec = importlib.util.spec_from_file_location(f"_model_{path.stem}", path)
    if not path.is_file() or not spec or not spec.loader:
        raise ShardplanError(f"there is no file {path}; check the path before ':{name}'")
    sys.path.insert(0, str(path.resolve().parent))  # As when Python runs the file.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    factories = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in factories:
        raise create_unknown_name_error(f"factory in {path}:", name, factories)
    match factories[name]():
        case (fn, tuple() | list() as args) if callable(fn):
            function = fn.function if isinstance(fn, Parallelized) else Function(fn)
            return Model(
                f"{path.name}:{name}", function, tuple(args), lambda: fill_shapes(tuple(args))
            )
    raise ShardplanError(f"{path}:{name} must return (fn, args), where args is a tuple")
