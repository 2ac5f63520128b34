"""Megatron-style parallelism degrees: `tp=4,cp=2,pp=4,dp=2,chunks=5,microbatch=1`."""

from typing import NamedTuple, Self

from ...cluster import Cluster
from ...errors import StrategyError, create_unknown_name_error
from ...frontends.roles import Role, Roles, assign_leaf_roles
from ...frontends.tracing import Traced
from ..pipelines.shape import PipelineShape
from ..search_options import MAX_MICROBATCHES
from .recipes import FSDP, Recipe

_MAX_DIGITS = 9


class Degrees(NamedTuple):
    """The degrees of tensor, context, pipeline and data parallelism.

    `chunks` counts interleaved model chunks per stage, and `microbatch` batch rows per replica.
    """

    tp: int = 1
    cp: int = 1
    pp: int = 1
    dp: int = 1
    chunks: int = 1
    microbatch: int = 1

    @classmethod
    def from_string(cls, text: str) -> Self:
        values: dict[str, int] = {}
        for entry in text.split(","):
            key, equals, value = map(str.strip, entry.partition("="))
            if not equals:
                raise StrategyError(f"the recipe has {entry!r}; write key=number, as in tp=8,dp=4")
            if key not in cls._fields:
                raise create_unknown_name_error("recipe key", key, cls._fields)
            if key in values:
                raise StrategyError(f"the recipe gives {key} twice; leave one out")
            if not value.isdecimal() or len(value) > _MAX_DIGITS or not int(value):
                raise StrategyError(
                    f"the recipe's {key} is {value!r}; give a whole number from 1 to "
                    f"{10**_MAX_DIGITS - 1:,}"
                )
            values[key] = int(value)
        degrees = cls(**values)
        if degrees.chunks > 1 and degrees.pp == 1:
            raise StrategyError(
                f"the recipe has chunks={degrees.chunks} but no pipeline to interleave them in; "
                "give pp too, or leave chunks out"
            )
        return degrees

    def __str__(self) -> str:
        return ",".join(f"{key}={n}" for key, n in self._asdict().items() if n > 1) or "dp=1"

    @property
    def devices(self) -> int:
        return self.tp * self.cp * self.pp * self.dp

    def check_devices(self, cluster: Cluster) -> None:
        if self.devices != cluster.devices:
            replica_count, remainder = divmod(cluster.devices, self.devices // self.dp)
            fix = "change a degree" if remainder else f"set dp={replica_count}"
            raise StrategyError(
                f"the recipe needs tp x cp x pp x dp = {self.tp} x {self.cp} x {self.pp} x "
                f"{self.dp} = {self.devices} devices, but the cluster has {cluster.devices}; {fix}"
            )

    def to_recipe(self, traced: Traced, roles: Roles) -> Recipe:
        """Enables sequence parallelism, and a distributed optimizer for a training step."""
        flat_roles = assign_leaf_roles(traced, roles)
        arguments = zip(traced.graph.body.arguments, flat_roles)
        shapes = [x.type.shape for x, role in arguments if role is Role.BATCH and x.type.rank]
        if not shapes:
            raise StrategyError(
                "a recipe needs the roles of the arguments (weights and batch), which built-in "
                "models and configs declare; omit the recipe to search without them"
            )
        count = self._count_microbatches(shapes[0][0])
        sharded = FSDP.sharded_roles if Role.OPTIMIZER in flat_roles else frozenset()
        # Decoding has one token per row, and tabular features have no sequence dimension.
        has_sequence = any(
            len(shape) == 2 and shape[1] % (self.tp * self.cp) == 0 for shape in shapes
        )
        shape = PipelineShape(self.pp, count, self.chunks, as_megatron=True)
        recipe = Recipe(sharded, context=self.cp, pipeline=shape)
        return recipe.add_tensor_parallelism(self.tp, has_sequence)

    def _count_microbatches(self, batch: int) -> int:
        count, remainder = divmod(batch, rows := self.dp * self.microbatch)
        if remainder:
            raise StrategyError(
                f"dp x microbatch = {self.dp} x {self.microbatch} = {rows} rows do not divide the "
                f"batch of {batch}; change one of the three"
            )
        if count > MAX_MICROBATCHES:
            raise StrategyError(
                f"a batch of {batch} makes {count} microbatches of {rows} rows, and the limit is "
                f"{MAX_MICROBATCHES}; lower the batch, or raise the recipe's microbatch or dp"
            )
        if self.chunks > 1 and count % self.pp:
            raise StrategyError(
                f"interleaving needs a number of microbatches that pp={self.pp} divides, but a "
                f"batch of {batch} makes {count} of {rows} rows; leave chunks out, or change the "
                "batch or microbatch"
            )
        return count
