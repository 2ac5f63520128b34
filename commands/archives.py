"""A model's arguments and results in `.npz` files."""

import io
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._support.files import write_atomically
from ..errors import ShardplanError, create_unknown_name_error
from ..layouts import TensorType


def list_array_names(roots: Mapping[str, Any]) -> list[str]:
    """Returns each leaf's last key if those are unique, else its path, as `params/layers/0/w`."""
    paths = [
        [root, *(jax.tree_util.keystr((key,), simple=True) for key in path)]
        for root, tree in roots.items()
        for path, _ in jax.tree.leaves_with_path(tree)
    ]
    keys = [path[-1] for path in paths]
    if len(set(keys)) == len(keys) and not any(key.isdecimal() for key in keys):
        return keys
    return ["/".join(path) for path in paths]


def read_arrays(path: str, names: Sequence[str], shapes: Sequence[Any]) -> dict[int, np.ndarray]:
    """Returns the file's arrays, by their indices in `names`."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if unknown := [name for name in archive if name not in names]:
                raise ShardplanError(
                    f"{path}: {create_unknown_name_error('array', unknown[0], names)}"
                )
            return {
                i: _check_array(np.asarray(archive[name]), shapes[i], f"{path}: {name!r}")
                for i, name in enumerate(names)
                if name in archive
            }
    except OSError as error:
        raise ShardplanError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ShardplanError(
            f"{path} is not an .npz file of plain arrays ({error}); write it with numpy.savez"
        ) from None


def write_arrays(path: str, arrays: Mapping[str, Any]) -> None:
    data = io.BytesIO()
    # In numpy.savez, an array named `file` would collide with the first parameter.
    with zipfile.ZipFile(data, "w") as archive:
        for name, x in arrays.items():
            x = jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, np.asarray(x, _get_storage_dtype(x.dtype)), allow_pickle=False)
    write_atomically(path, data.getvalue())


def _get_storage_dtype(dtype: Any) -> Any:
    """The .npy format supports only NumPy's own dtypes, so bfloat16 is stored as float32."""
    return np.dtype(np.float32) if getattr(dtype, "isbuiltin", None) == 2 else dtype


def _check_array(array: np.ndarray, expected: Any, location: str) -> np.ndarray:
    stored = TensorType(expected.shape, _get_storage_dtype(expected.dtype))
    if array.shape != stored.shape or array.dtype.name != stored.dtype.name:
        fix = f"save it with .astype({stored.dtype.name!r})"
        raise ShardplanError(
            f"{location} is {TensorType(array.shape, array.dtype)}, but the model expects "
            f"{stored}; "
            + (fix if array.shape == stored.shape else "change the array's shape or the model's")
        )
    return array.astype(expected.dtype, copy=False)
