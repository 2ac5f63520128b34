"""Dataset input and output ops, and functions mapped over the batch dimension."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...._support.lazy import jax
from ....layouts import Array, TensorType
from ...attributes import require, to_dtype, validate_choice, validate_minimum, validate_shape
from ...base import Fusion, OpInfo, Shard
from ...notation import check_strategy_format
from ...registry import from_kernel, named
from ...rule import Dim, Factor, Rule, factors
from ..random.sampling import make_seeded_key, sample_uniform_shard


class Batch(OpInfo):
    """Tensors with a common batch sharding. In a user strategy, equal counts share a grid axis."""

    fusion = Fusion.LOOP

    def declare(self) -> Rule:
        if (strategy := self.params.get("strategy")) is None:
            rows = Factor()
            dims = [[rows, *factors(y.rank - 1)][: y.rank] for y in self.outputs]
        else:
            shared: dict[tuple[int, int], Factor] = {}
            dims = [
                [
                    shared.setdefault((count, counts[:i].count(count)), Factor())
                    if count > 1
                    else None
                    for i, count in enumerate(counts)
                ]
                for counts in strategy
            ]
        return Rule(dims[: len(self.inputs)], dims)

    @property
    def strategy_dims(self) -> Sequence[Sequence[Dim]]:
        return self.rule.outputs

    def adapt_strategy(self, strategy: Any, devices: int) -> tuple[OpInfo, Any]:
        if check_strategy_format(self, strategy):
            return self, strategy
        return dataclasses.replace(self, params={**self.params, "strategy": strategy}), strategy

    def order_mesh_axes(self, cuts: Mapping[Factor, int], repeats: Factor) -> Sequence[Factor]:
        """`repeats` is leftmost, unless a factor has the same shard count; the two then swap."""
        first = next((f for f in self.factors if cuts[f] == cuts[repeats] > 1), repeats)
        return [first, *(repeats if f is first else f for f in self.factors)]


class GetNext(Batch):
    """Generates a synthetic batch. Each device generates only its shard."""

    def adapt_strategy(self, strategy: Any, devices: int) -> tuple[OpInfo, Any]:
        rows = 1 if self.params["full_batch"] else devices
        by_rows = [[rows, *[1] * y.rank][: y.rank] for y in self.outputs]
        return super().adapt_strategy(
            strategy or self.params["dataset_strategy"] or by_rows, devices
        )

    def kernel(self, shard: Shard) -> list[Array]:
        batch = []
        for i, (_, dtype) in enumerate(self.outputs):
            samples = sample_uniform_shard(shard, make_seeded_key(self.params["seed"], i), i)
            batch.append((samples < 0.5 if dtype.kind in "iub" else samples).astype(dtype))
        return batch


class BatchParallel(OpInfo):
    """Batched inputs are sharded like input 0, or are replicated and sliced on each device."""

    def declare(self) -> Rule:
        rows = Factor()

        def make_dims(tensor: TensorType, is_sharded: bool) -> list[Dim]:
            return [rows if is_sharded and dim == 0 else None for dim in range(tensor.rank)]

        inputs = [make_dims(x, i in self.params["cut"]) for i, x in enumerate(self.inputs)]
        return Rule(inputs, [make_dims(y, True) for y in self.outputs])

    def adapt_strategy(self, strategy: Any, devices: int) -> tuple[OpInfo, Any]:
        if check_strategy_format(self, strategy):
            return self, strategy
        sharded = [i for i in self.params["batched"] if i == 0 or strategy[i][0] > 1]
        return dataclasses.replace(self, params={**self.params, "cut": sharded}), strategy

    def kernel(self, shard: Shard, *inputs: Array) -> Any:
        replicated = set(self.params["batched"]) - set(self.params["cut"])
        rows = shard.along(0)
        return self.apply(
            *(rows.take_local_slice(x, 0) if i in replicated else x for i, x in enumerate(inputs))
        )


@named("VirtualDataset", "VirtualOutput")
def _build_virtual_op(*tensors: TensorType) -> OpInfo:
    """Returns its inputs unchanged."""
    require(tensors, "expects one input or more")
    return Batch(tensors, tensors, lambda x, *others: [x, *others] if others else x)


@named("GetNext")
def _build_get_next(
    *,
    shapes: Sequence[Sequence[int]],
    output_num: int | None = None,
    types: Sequence[str] | None = None,
    dataset_strategy: Sequence[Sequence[int]] | None = None,
    full_batch: bool = False,
    seed: int = 0,
) -> OpInfo:
    """A synthetic batch: floats in [0, 1), integers 0 or 1. The strategy shards the outputs."""
    types = ["float32"] * len(shapes) if types is None else types
    validate_minimum(0, seed=seed)
    require(
        len(shapes) == len(types) > 0 and output_num in (None, len(shapes)),
        f"has {len(shapes)} shapes, {len(types)} types and output_num {output_num}; "
        "give one shape and one type per output",
    )
    outputs = [TensorType(validate_shape(s), to_dtype(t)) for s, t in zip(shapes, types)]
    settings = {"dataset_strategy": dataset_strategy, "full_batch": full_batch, "seed": seed}
    return from_kernel(GetNext, [], outputs, **settings)


@named("BatchParallel")
def _build_batch_parallel(
    *inputs: TensorType, function: str | Callable[..., Any] | None = None
) -> OpInfo:
    """Maps `function`, a callable or a name in `jax.numpy`, over rows. None returns input 0."""
    require(inputs and inputs[0].rank, "expects a first input with a batch dimension")
    batched = [i for i, x in enumerate(inputs) if x.shape[:1] == inputs[0].shape[:1]]
    params = {"batched": batched, "cut": batched}
    if function is None:
        return BatchParallel(inputs, inputs[:1], lambda *xs: xs[0], params)
    functions = vars(jax.numpy)
    row_function = (
        function
        if callable(function)
        else functions[validate_choice(function, functions, "function")]
    )
    apply = jax.vmap(row_function, [0 if i in batched else None for i in range(len(inputs))])
    results = jax.tree.leaves(jax.eval_shape(apply, *(jax.ShapeDtypeStruct(*x) for x in inputs)))
    return BatchParallel(inputs, [TensorType(y.shape, y.dtype) for y in results], apply, params)
