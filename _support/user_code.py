"""Distinguishes a user's source files from those of shardplan and of installed libraries."""

import functools
import importlib.util
import os
import sys
import sysconfig
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# In a checkout, the package directory also contains examples and tests, which count as user code.
PACKAGE_PATHS = tuple(
    str(path)
    for path in _PACKAGE.iterdir()
    if path.suffix == ".py" or (path / "__init__.py").exists()
)
BUILT_IN_MODELS = str(_PACKAGE / "models")
# Treated as library code: the line that calls `dense` or `norm` is the more useful location.
BUILT_IN_LAYERS = str(_PACKAGE / "models" / "weights.py")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts"))


def is_jax_file(filename: str) -> bool:
    return filename.startswith(_find_jax_directories())


@functools.lru_cache(maxsize=4096)
def is_user_file(filename: str) -> bool:
    if filename.startswith(("<frozen", *PACKAGE_PATHS, *_LIBRARIES)) or is_jax_file(filename):
        return False
    # A .pth file or PYTHONPATH may add pip-installed packages from any directory.
    import_roots = [
        directory for directory in Path(filename).parents[1:] if str(directory) in sys.path
    ]
    return not import_roots or not any(import_roots[0].glob("*.dist-info"))


@functools.cache
def _find_jax_directories() -> tuple[str, ...]:
    spec = importlib.util.find_spec("jax")
    return tuple(path + os.sep for path in (spec and spec.submodule_search_locations) or ())
