"""Summarizes argument layouts as regular expressions over pytree paths."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import jax
from jax.sharding import PartitionSpec

from ...frontends.roles import Role
from ...frontends.tracing import Traced
from ...layouts import Axes, DeviceMatrix

Dims = tuple[Axes, ...]  # The mesh axes that shard each dimension.
Path = tuple[str, ...]  # The argument name, followed by the pytree keys of one leaf.


class PartitionRules(NamedTuple):
    """A leaf gets the spec of the first pattern that matches its path, such as `p/up/w`."""

    matrix: DeviceMatrix
    rules: tuple[tuple[str, PartitionSpec], ...]

    def find_spec(self, path: Path) -> PartitionSpec:
        return next(spec for pattern, spec in self.rules if re.search(pattern, "/".join(path)))


def list_leaf_paths(traced: Traced) -> list[Path]:
    tree, keystr = traced.argument_tree, jax.tree_util.keystr
    keyed = jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))
    return [
        (name.removesuffix(keystr(keys[1:])), *(keystr((key,), simple=True) for key in keys[1:]))
        for name, (keys, _) in zip(traced.graph.argument_names, keyed)
    ]


def build_partition_rules(
    matrix: DeviceMatrix,
    paths: Sequence[Path],
    layouts: Sequence[Dims],
    roles: Sequence[Role | None],
) -> PartitionRules:
    """Builds one rule per spec, rarest first, so that the most common one can match `.*`."""
    matrix, layouts = _merge_axes(matrix, layouts)
    matrix = DeviceMatrix(matrix.sizes, _name_axes(matrix, layouts, roles))
    by_spec: dict[PartitionSpec, list[Path]] = defaultdict(list)
    for path, dims in zip(paths, layouts):
        by_spec[_to_spec(dims, matrix)].append(path)
    ordered = sorted(by_spec, key=lambda spec: len(by_spec[spec]))
    rules = []
    for i, spec in enumerate(ordered):
        others = ["/".join(path) for later in ordered[i + 1 :] for path in by_spec[later]]
        rules.append(("|".join(_select_patterns(by_spec[spec], others)) if others else ".*", spec))
    return PartitionRules(matrix, tuple(rules))


def _select_patterns(paths: list[Path], others: list[str]) -> list[str]:
    """Greedy set cover: the patterns together match all of `paths` and none of `others`."""
    matches: dict[str, set[Path]] = defaultdict(set)
    for path in paths:
        for pattern in _list_patterns(path):
            matches[pattern].add(path)
    uncovered, selected = set(paths), []
    for pattern in sorted(matches, key=lambda pattern: (-len(matches[pattern]), len(pattern))):
        if matches[pattern] & uncovered and not any(map(re.compile(pattern).search, others)):
            selected.append(pattern)
            uncovered -= matches[pattern]
    return sorted(selected)


def _list_patterns(path: Path) -> list[str]:
    """Prefixes and suffixes of `path` with wildcard layer indices, then the exact path."""
    exact = [re.escape(part) for part in path]
    wildcard = [exact[0], *(re.sub(r"(?<![^_])\d+$", r"\\d+", part) for part in exact[1:])]
    prefixes = [f"^{'/'.join(wildcard[:n])}/" for n in range(1, len(path))]
    suffixes = [f"/{'/'.join(wildcard[n:])}$" for n in range(1, len(path))]
    combined = [f"{prefixes[0]}(.*/)?{suffix[1:]}" for suffix in suffixes]
    return [
        *prefixes,
        *suffixes,
        *combined,
        *(f"^{'/'.join(parts)}$" for parts in (wildcard, exact)),
    ]


def _to_spec(dims: Dims, matrix: DeviceMatrix) -> PartitionSpec:
    """Omits trailing Nones, so that one spec applies to arrays of several ranks."""
    last = max((dim + 1 for dim, axes in enumerate(dims) if axes), default=0)
    return PartitionSpec(
        *(tuple(matrix.names[axis] for axis in axes) or None for axes in dims[:last])
    )


def _merge_axes(matrix: DeviceMatrix, layouts: Sequence[Dims]) -> tuple[DeviceMatrix, list[Dims]]:
    """Merges adjacent axes that always shard the same dimension."""
    axis_groups = {axes for dims in layouts for axes in dims}

    def is_mergeable(axis: int) -> bool:
        return axis > 0 and all(
            (axis - 1, axis) in pairwise(axes) or not {axis - 1, axis} & {*axes}
            for axes in axis_groups
        )

    sizes, new_indices = [], {}
    for axis, size in enumerate(matrix.sizes):
        if is_mergeable(axis):
            sizes[-1] *= size
        else:
            new_indices[axis] = len(sizes)
            sizes.append(size)
    renumbered = {
        axes: tuple(new_indices[axis] for axis in axes if axis in new_indices)
        for axes in axis_groups
    }
    return DeviceMatrix(tuple(sizes)), [
        tuple(map(renumbered.__getitem__, dims)) for dims in layouts
    ]


def _name_axes(
    matrix: DeviceMatrix, layouts: Sequence[Dims], roles: Sequence[Role | None]
) -> tuple[str, ...]:
    """Names each axis by the arguments that it shards, following MaxText."""
    axes_by_role: dict[Role | None, set[int]] = defaultdict(set)
    for dims, role in zip(layouts, roles):
        axes_by_role[role].update(axis for axes in dims for axis in axes)
    names, name_counts = [], Counter[str]()
    for axis in matrix.axes:
        if axis in axes_by_role[Role.WEIGHTS]:
            name = "fsdp" if axis in axes_by_role[Role.BATCH] else "tensor"
        else:
            name = "data"
        name_counts[name] += 1
        names.append(name + str(name_counts[name]) * (name_counts[name] > 1))
    return tuple(names)
