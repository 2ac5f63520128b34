"""The base class of ops whose kernels start with a halo exchange."""

from collections.abc import Iterable, Sequence

from ..cluster import Collective
from ..device_kernels.halo_exchange import MAX_ROUNDS, Route
from ..layouts import Array, Exchange, Group, TensorType
from .attributes import resize_dims
from .base import OpInfo, Shard


class RoutedOp(OpInfo):
    """An op whose devices exchange the elements they need, one sharded dimension at a time."""

    def list_routed_dims(self) -> Iterable[int]:
        """The dimensions of input 0 that need an exchange when they are sharded."""
        raise NotImplementedError

    def get_route(self, dim: int, shard_count: int) -> Route | None:
        raise NotImplementedError

    def list_sent_types(self, shard: Shard) -> Sequence[TensorType]:
        """The types of the arrays that the kernel passes to `exchange_halos`."""
        return shard.inputs[:1]

    def get_routed_groups(self, shard: Shard) -> dict[int, Group]:
        matrix, dims = shard.strategy.matrix, shard.strategy.inputs[0].dims
        return {dim: Group(matrix, dims[dim]) for dim in self.list_routed_dims() if dims[dim]}

    def get_routes(self, shard: Shard) -> dict[int, Route]:
        groups = self.get_routed_groups(shard).items()
        return {dim: route for dim, group in groups if (route := self.get_route(dim, group.size))}

    def exchange_halos(self, shard: Shard, x: Array, fill: Array = None) -> Array:
        for dim, route in self.get_routes(shard).items():
            x = route.run_exchange(shard.along(dim), x, dim, fill)
        return x

    def exchanges(self, shard: Shard) -> list[Exchange]:
        exchanges, routes = [], self.get_routes(shard)
        for tensor in self.list_sent_types(shard):
            for dim, route in routes.items():
                axes, slice_bytes = (
                    shard.strategy.inputs[0].dims[dim],
                    resize_dims(tensor, [dim], 1).nbytes,
                )
                exchanges += [
                    Exchange(Collective.PERMUTE, axes, slice_bytes * r[0].length)
                    for r in route.send_rounds
                ]
                tensor = resize_dims(tensor, [dim], route.width)
        return exchanges

    def check_support(self, shard: Shard) -> str | None:
        for dim, group in self.get_routed_groups(shard).items():
            if not self.get_route(dim, group.size):
                return (
                    f"the {group.size} shards of dimension {dim} are not aligned with "
                    f"the dilation, or need more than {MAX_ROUNDS} rounds of sends"
                )
        return None
