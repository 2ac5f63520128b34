"""Flax NNX objects in a call's arguments, which the function may mutate.

NNX objects are pytrees, and are passed like any argument. This module adds reference semantics:
an object that occurs twice keeps its identity, and mutations propagate to the caller.
"""

import functools
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from ..jax_compat.tracing import TreeDef


@jax.tree_util.register_static
@dataclass(frozen=True)
class ObjectRef:
    """A reference to an NNX object by its index."""

    index: int


def _get_nnx() -> Any:
    """Returns `flax.nnx`, or None if it is not imported, in which case no NNX objects exist."""
    return sys.modules.get("flax.nnx")


def _is_object(x: Any) -> bool:
    return _is_object_type(type(x))


# These run for every argument of every call, and Flax's metaclasses make isinstance slow.
@functools.cache
def _is_object_type(kind: type) -> bool:
    return issubclass(kind, _get_nnx().Pytree | _get_nnx().Variable)


@functools.cache
def _is_opaque_type(kind: type) -> bool:
    """An `nnx.State` belongs to Flax's functional style, so it counts as a value."""
    return _is_object_type(kind) or issubclass(kind, _get_nnx().State | ObjectRef)


def _flatten_object(parent: Any) -> tuple[list[Any], TreeDef]:
    """Flattens `parent` to its arrays and child objects, without recursing into the children."""
    return jax.tree.flatten(
        parent, lambda x: x is not parent and (isinstance(x, ObjectRef) or _is_object(x))
    )


def _flatten_to_objects(tree: Any) -> tuple[list[Any], TreeDef]:
    return jax.tree.flatten(tree, lambda x: _is_opaque_type(type(x)))


def _overwrite_object(old: Any, new: Any) -> None:
    if isinstance(old, _get_nnx().Variable):
        old.update_from_state(new)
    else:
        vars(old).clear()
        vars(old).update(vars(new))


def list_nnx_objects(tree: Any) -> list[Any]:
    """Lists each module, optimizer and variable once. An `ObjectRef` indexes this list."""
    if not (nnx := _get_nnx()):
        return []
    objects, stack = (
        {},
        [x for x in reversed(_flatten_to_objects(tree)[0]) if _is_object_type(type(x))],
    )
    while stack:
        if _is_object(x := stack.pop()) and id(x) not in objects:
            objects[id(x)] = x
            if not isinstance(x, nnx.Variable) and jax.tree_util.is_tree_node(type(x)):
                stack += reversed(_flatten_object(x)[0])
    return list(objects.values())


def replace_aliases(tree: Any) -> Any:
    """Copies `tree`, with an `ObjectRef` for each repeated occurrence of an object."""
    if not _get_nnx():
        return tree
    indices: dict[int, int] = {}

    def copy_object(x: Any) -> Any:
        if not _is_object(x):
            return x
        if id(x) in indices:
            return ObjectRef(indices[id(x)])
        indices[id(x)] = len(indices)
        if isinstance(x, _get_nnx().Variable) or not jax.tree_util.is_tree_node(type(x)):
            return x
        parts, structure = _flatten_object(x)
        return structure.unflatten([copy_object(part) for part in parts])

    parts, structure = _flatten_to_objects(tree)
    return structure.unflatten([copy_object(part) for part in parts])


def restore_aliases(tree: Any) -> Any:
    """Inverts `replace_aliases`, mutating the objects in `tree`."""
    if not (objects := list_nnx_objects(tree)):
        return tree

    def resolve_refs(parts: list[Any], structure: TreeDef) -> Any:
        return structure.unflatten(
            [objects[x.index] if isinstance(x, ObjectRef) else x for x in parts]
        )

    for parent in objects:
        _overwrite_object(parent, resolve_refs(*_flatten_object(parent)))
    return resolve_refs(*_flatten_to_objects(tree))


class _TreeTemplate(NamedTuple):
    """A pytree to rebuild after a call. An integer leaf is the index of an output leaf."""

    structure: TreeDef
    leaves: tuple[int | ObjectRef, ...]


class Updates(NamedTuple):
    """A function's mutations of NNX objects. Indices beyond the arguments' denote new objects."""

    objects: dict[int, _TreeTemplate]  # A new object precedes its parents.
    result: _TreeTemplate

    def apply_to_objects(self, objects: Sequence[Any], outputs: Any) -> Any:
        """Updates the caller's `objects` from the flat `outputs`, and returns the call's result."""
        objects_by_index, leaves = dict(enumerate(objects)), jax.tree.leaves(outputs)

        def build_tree(template: _TreeTemplate) -> Any:
            return template.structure.unflatten(
                [
                    leaves[x] if isinstance(x, int) else objects_by_index[x.index]
                    for x in template.leaves
                ]
            )

        for index, template in self.objects.items():
            if index in objects_by_index:
                _overwrite_object(objects_by_index[index], build_tree(template))
            else:
                objects_by_index[index] = build_tree(template)
        return build_tree(self.result)


class UpdateRecorder:
    """Snapshots the traced arguments before the function runs, to detect its mutations."""

    def __init__(self, arguments: Any, leaves: Sequence[Any], donated: Collection[int]) -> None:
        self._objects = list_nnx_objects(arguments)
        self._before = [_flatten_object(x) for x in self._objects]
        self._leaves = list(leaves)
        # A donated array is invalid after the call, so its parent needs a new one even if equal.
        self._donated = {id(leaves[i]) for i in donated}

    def collect_updates(self, result: Any) -> tuple[Any, list[Any], Updates, dict[int, int]]:
        """Returns the result, the mutated arrays that are not in it, the updates, and a map from
        each replaced argument leaf to the output that replaces it.
        """
        returned = replace_aliases(result)
        outputs = jax.tree.leaves(returned)
        count, output_indices = (
            len(outputs),
            {id(x): j for j, x in reversed(list(enumerate(outputs)))},
        )
        indices = {id(x): index for index, x in enumerate(self._objects)}
        templates: dict[int, _TreeTemplate] = {}

        def encode_leaf(x: Any) -> int | ObjectRef:
            if not _is_object(x):
                if id(x) not in output_indices:
                    output_indices[id(x)] = len(outputs)
                    outputs.append(x)
                return output_indices[id(x)]
            if id(x) not in indices:
                index = indices[id(x)] = len(indices)
                templates[index] = build_template(*_flatten_object(x))
            return ObjectRef(indices[id(x)])

        def build_template(parts: list[Any], structure: TreeDef) -> _TreeTemplate:
            return _TreeTemplate(structure, tuple(map(encode_leaf, parts)))

        arguments, replaced = {id(x): i for i, x in enumerate(self._leaves)}, {}
        for index, (before, structure) in enumerate(self._before):
            after, new_structure = _flatten_object(self._objects[index])
            is_unchanged = new_structure == structure and all(x is y for x, y in zip(before, after))
            if is_unchanged and not any(
                id(x) in self._donated or id(x) in output_indices for x in before
            ):
                continue
            templates[index] = template = build_template(after, new_structure)
            for old, new in zip(before, template.leaves) if new_structure == structure else ():
                if id(old) in arguments and isinstance(new, int):
                    replaced[arguments[id(old)]] = new
        updates = Updates(templates, build_template(*jax.tree.flatten(result, _is_object)))
        return returned, outputs[count:], updates, replaced
