"""Converts a module's arguments and results to and from pytrees, including custom objects."""

import enum
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import torch

_OPAQUE = type, types.ModuleType, types.FunctionType, enum.Enum, torch.nn.Module


@dataclass(frozen=True)
class _StaticData:
    """An object's class, the names of the fields that hold arrays, and its other fields."""

    object_type: type
    names: tuple[str, ...]
    static_fields: dict[str, Any] = field(hash=False, repr=False)


@jax.tree_util.register_pytree_with_keys_class
class TorchObject(Mapping[str, Any]):
    """A pytree for a `ModelOutput`, a dataclass or a cache, indexed by key, attribute or position.

    When passed to `apply`, it is converted back to its original class.
    """

    def __init__(self, static_data: _StaticData, values: Any) -> None:
        self._static_data, self._fields = static_data, dict(zip(static_data.names, values))

    def __getitem__(self, key: Any) -> Any:
        return self._fields[key] if isinstance(key, str) else tuple(self._fields.values())[key]

    def __getattr__(self, name: str) -> Any:
        is_internal = name in ("_static_data", "_fields")
        fields = {} if is_internal else self._static_data.static_fields | self._fields
        if name not in fields:
            raise AttributeError(name)
        return fields[name]

    def __iter__(self) -> Any:
        return iter(self._fields)

    def __contains__(self, key: object) -> bool:
        return key in self._fields

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._fields.items())
        return f"{self._static_data.object_type.__name__}({fields})"

    def tree_flatten_with_keys(self) -> tuple[Any, _StaticData]:
        return [(jax.tree_util.DictKey(k), v) for k, v in self._fields.items()], self._static_data

    @classmethod
    def tree_unflatten(cls, static_data: _StaticData, values: Any) -> "TorchObject":
        return cls(static_data, values)


def to_jax(tree: Any, to_array: Callable[[torch.Tensor], Any]) -> Any:
    return _TreeConverter(to_array).convert_tree(tree)


def from_jax(tree: Any, to_tensor: Callable[[Any], torch.Tensor]) -> Any:
    if isinstance(tree, jax.Array | np.ndarray):
        return to_tensor(tree)
    if not isinstance(tree, TorchObject):
        return _map_container(tree, lambda x: from_jax(x, to_tensor))
    object_type, static_fields = tree._static_data.object_type, tree._static_data.static_fields
    instance = object_type.__new__(object_type)  # pyright: ignore
    fields = {k: from_jax(v, to_tensor) for k, v in tree.items()}
    # Lists and dicts are copied, since the module may change them.
    vars(instance).update(from_jax(static_fields, to_tensor) | fields)
    if isinstance(instance, dict):
        for name, value in fields.items():
            instance[name] = value
    return instance


class _TreeConverter:
    def __init__(self, to_array: Callable[[torch.Tensor], Any]) -> None:
        self._to_array, self._tensor_count, self._visiting = to_array, 0, set()

    def convert_tree(self, tree: Any) -> Any:
        if isinstance(tree, torch.Tensor):
            self._tensor_count += 1
            return self._to_array(tree)
        if not hasattr(tree, "__dict__") or type(tree).__module__ == "collections":
            return _map_container(tree, self.convert_tree)
        if isinstance(tree, _OPAQUE) or id(tree) in self._visiting:
            return tree
        self._visiting.add(id(tree))
        array_fields, static_fields = {}, {}
        for name, value in ({**tree} if isinstance(tree, dict) else {}).items():
            self._convert_field(name, value, array_fields, static_fields)
        for name, value in vars(tree).items():
            if name not in array_fields:
                self._convert_field(name, value, array_fields, static_fields)
        self._visiting.remove(id(tree))
        static_data = _StaticData(type(tree), tuple(array_fields), static_fields)
        return TorchObject(static_data, array_fields.values())

    def _convert_field(
        self, name: str, value: Any, array_fields: dict[str, Any], static_fields: dict[str, Any]
    ) -> None:
        previous_count, converted = self._tensor_count, self.convert_tree(value)
        if self._tensor_count > previous_count:
            array_fields[name] = converted
        else:
            static_fields[name] = value


def _map_container(tree: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(tree, Mapping):
        return {key: function(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return list(map(function, tree))
    if not isinstance(tree, tuple) or isinstance(tree, torch.Size):
        return tree
    items = tuple(map(function, tree))
    return type(tree)(*items) if hasattr(tree, "_fields") else items
