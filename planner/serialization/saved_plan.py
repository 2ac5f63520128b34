"""A plan without its model: `shardplan.load_plan`."""

import ast
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..._support.documents import MAX_BYTES, read_document
from ..._support.files import PathLike, write_atomically
from ...cluster import load_cluster
from ...errors import ShardplanError
from ...layouts import DeviceMatrix, Layout, TensorType
from ...passes.pipeline.stacks import StagePlacement
from ..placement import Leaves, Placement
from .file_format import LeafRecord, PlanDocument, parse_layout, parse_type, validate_document

_PRNG_IMPLS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}


class SavedPlan(Placement):
    """A plan without its model, as returned by `load_plan`. `parallelize(fn, plan=...)` runs it.

    It has the estimates, specs and shardings of a `Plan`. In its pytrees, a container other than
    a dict, list or tuple becomes a tuple of its children.
    """

    def __init__(self, document: PlanDocument, source_name: str) -> None:
        self.document, self.source_name = document, source_name
        metrics = document.figures
        self.step_seconds, self.wire_bytes = metrics.step_seconds, metrics.wire_bytes
        self.compute_seconds, self.comm_seconds = metrics.compute_seconds, metrics.comm_seconds
        self.peak_bytes, self.memory_limit = metrics.peak_bytes, document.memory_limit
        self.gap, self.search_seconds = metrics.gap, metrics.search_seconds
        self.fallbacks, self.recomputed_seconds = metrics.fallbacks, metrics.recomputed_seconds
        self.microbatches = document.rewrites.microbatches
        self.stages = document.pipeline.stages if document.pipeline else 1
        try:
            self.cluster = load_cluster(document.cluster)
        except ShardplanError as error:
            raise ShardplanError(f"{source_name}: {error}") from None
        names, sizes = zip(*document.mesh)
        self.matrix = matrix = DeviceMatrix(sizes, names)
        global_matrix = self.global_matrix
        if global_matrix.devices != self.cluster.devices or len(set(global_matrix.names)) < len(
            global_matrix.names
        ):
            raise ShardplanError(
                f"{source_name}: the mesh {global_matrix} needs distinct names, and sizes whose "
                f"product is the cluster's {self.cluster.devices} devices; plan again for another "
                "cluster"
            )
        self._read_layout = functools.cache(functools.partial(parse_layout, matrix=matrix))
        self.arguments = self._load_leaves(
            "argument_tree", document.argument_tree, document.arguments
        )
        self.results = self._load_leaves("result_tree", document.result_tree, document.results)

    @functools.cached_property
    def is_edited(self) -> bool:
        return self.document.compute_checksum() != self.document.checksum

    def save(self, path: PathLike) -> None:
        """Atomically writes the plan to `path`. Raises ShardplanError if that fails."""
        data = self.document.to_json().encode()
        if len(data) > MAX_BYTES:
            raise ShardplanError(
                f"cannot write {path}: the plan takes over {MAX_BYTES // 2**20} MiB, so it could "
                "not be loaded; stack the model's layers under lax.scan"
            )
        write_atomically(path, data)

    def load_layout(self, text: str, type_text: str, owner: str) -> Layout:
        try:
            return self._read_layout(text, type_text)
        except ValueError as error:
            raise ShardplanError(f"{self.source_name}: {owner}: {error}") from None

    def _load_leaves(self, key: str, tree_text: str, records: Sequence[LeafRecord]) -> Leaves:
        try:
            indices, tree = jax.tree.flatten(ast.literal_eval(tree_text))
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            indices = tree = None
        if indices != list(range(len(records))):
            raise ShardplanError(
                f"{self.source_name}: {key} must nest the numbers below {len(records)} in dicts, "
                "lists and tuples; restore the file"
            )
        layouts = [self.load_layout(leaf.layout, leaf.type, leaf.name) for leaf in records]
        for leaf, layout in zip(records, layouts):
            if layout.partial:
                raise ShardplanError(
                    f"{self.source_name}: {leaf.name} cannot be a partial sum; restore the file"
                )
        types = [self._load_type(leaf) for leaf in records]
        placements = map(self._load_placement, records, types, layouts) if self.stages > 1 else ()
        return Leaves(tree, types, layouts, [*placements])

    def _load_placement(
        self, leaf: LeafRecord, tensor: TensorType, layout: Layout
    ) -> StagePlacement:
        stages, dim = placement = StagePlacement(leaf.stages, leaf.stage_dim)
        is_divisible = dim is None or (
            dim < tensor.rank
            and not tensor.shape[dim]
            % (len(stages) * self.matrix.count_devices(layout.dims[dim]) or 1)
        )
        if not stages or max(stages) >= self.stages or not is_divisible:
            raise ShardplanError(
                f"{self.source_name}: {leaf.name}, {leaf.type}, cannot be placed on the stages "
                f"{list(stages)} of {self.stages}; restore the file"
            )
        return placement

    def _load_type(self, leaf: LeafRecord) -> TensorType:
        shape, name = parse_type(leaf.type)
        try:
            return TensorType(shape, _parse_dtype(name))
        except TypeError:
            raise ShardplanError(
                f"{self.source_name}: {leaf.name}: unknown dtype {name!r}; restore the file"
            ) from None


@functools.cache
def _parse_dtype(name: str) -> Any:
    if name in _PRNG_IMPLS:
        return jax.eval_shape(lambda: jax.random.key(0, impl=_PRNG_IMPLS[name])).dtype
    return jax.dtypes.float0 if name == "float0" else jnp.dtype(name)


def load_plan(path: PathLike) -> SavedPlan:
    """Reads a plan file. Needs neither the model nor devices, and executes no code from the file.

    Args:
        path: A file written by `Plan.save` or `shardplan plan --out`.

    Returns:
        A `SavedPlan`, which `parallelize(fn, plan=...)` runs.

    Raises:
        ShardplanError: The file is unreadable, invalid, or of an unsupported format version.
    """
    return SavedPlan(validate_document(read_document(path, is_json=True), str(path)), str(path))
