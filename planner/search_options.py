"""The user's search options, other than the cluster and the memory limit."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

from ..errors import ShardplanError

Recompute = Literal["auto", "as-written"]
# The microbatch loop holds its iteration indices as a constant array.
MAX_MICROBATCHES = 2**24


@dataclass(frozen=True)
class SearchOptions:
    """The search selects each count that is None. `stages=1` disables pipelining."""

    recompute: Recompute = "auto"
    microbatches: int | None = None
    stages: int | None = None

    def __post_init__(self) -> None:
        if self.recompute not in get_args(Recompute):
            raise ShardplanError(
                f"recompute is {self.recompute!r}; give 'auto' to let the planner choose, or "
                "'as-written' to keep the function's own jax.checkpoint calls and add none"
            )
        for name in "microbatches", "stages":
            if (count := getattr(self, name)) is None:
                continue
            if not isinstance(count, Integral) or isinstance(count, bool) or int(count) < 1:
                raise ShardplanError(
                    f"{name} is {count!r}; give a whole number from 1 up, or None to search for it"
                )
            if name == "microbatches" and int(count) > MAX_MICROBATCHES:
                raise ShardplanError(f"{name} is {count}; give at most {MAX_MICROBATCHES}")
            object.__setattr__(self, name, int(count))  # A NumPy integer cannot be written as JSON.


DEFAULT_OPTIONS = SearchOptions()
