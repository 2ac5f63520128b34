"""The schema of a graph file."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import jax.numpy as jnp
import pydantic
from pydantic import BeforeValidator, Field, FiniteFloat, PositiveInt

from .._support.parsing import parse_literal, parse_shape, parse_strategy
from .._support.schemas import FileEntry, describe_problem
from ..errors import ShardplanError, create_unknown_name_error
from ..ops_info import list_op_names

MAX_OPS = 20_000
_DTYPES = "float32 bfloat16 float16 int32 int16 int8 uint32 uint16 uint8 bool complex64".split()


def _to_list(value: Any) -> Any:
    """Converts a scalar, or comma-separated text such as `a, b`, to a list."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def _parse_shape(value: Any) -> Any:
    return parse_shape(value) if isinstance(value, str) else _to_list(value)


def _parse_strategy(value: Any) -> Any:
    strategy = parse_strategy(value) if isinstance(value, str) else value
    lists = strategy if isinstance(strategy, list | tuple) else [strategy]
    if strategy is not None and not all(isinstance(cuts, list | tuple) for cuts in lists):
        raise ValueError(f"{value!r} is not one list of shard counts per input, like [[2, 4]]")
    return strategy


def _parse_attribute(value: Any) -> Any:
    if isinstance(value, list):
        return [_parse_attribute(item) for item in value]
    return parse_literal(value) if isinstance(value, str) else value


def _parse_operand(value: Any) -> Any:
    if not isinstance(value, str | int | float):
        raise ValueError(f"{value!r} is neither a tensor's name nor a number")
    number = parse_literal(value) if isinstance(value, str) else value
    return number if type(number) in (int, float) else value


Name = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]
Names = Annotated[list[Name], BeforeValidator(_to_list), Field(min_length=1)]
Size = Annotated[int, Field(ge=0, lt=2**31)]


class _GraphFileEntry(FileEntry):
    @classmethod
    def normalize_entry(cls, entry: Mapping[str, Any]) -> dict[str, Any]:
        """Treats a key with a null value as omitted."""
        return {key: value for key, value in entry.items() if value is not None}


class TensorEntry(_GraphFileEntry):
    """Generated values are drawn from the half-open interval `range`."""

    shape: Annotated[list[Size], BeforeValidator(_parse_shape)]
    dtype: str = "float32"
    range: tuple[FiniteFloat, FiniteFloat] | None = None

    @pydantic.model_validator(mode="after")
    def _check_fields(self) -> Self:
        self.dtype = self.dtype.strip().lower()
        if self.dtype not in _DTYPES:
            raise ValueError(f"dtype {self.dtype!r} is not one of {', '.join(_DTYPES)}")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError(f"range {list(self.range)} is empty; give [lowest, one past highest]")
        if self.range and jnp.issubdtype(self.dtype, jnp.integer):
            limits = jnp.iinfo(self.dtype)
            if self.range[0] < limits.min or self.range[1] > limits.max + 1:
                raise ValueError(f"range {list(self.range)} does not fit {self.dtype}")
        return self


Tensor = Annotated[
    TensorEntry, BeforeValidator(lambda x: x if isinstance(x, dict) else {"shape": x})
]


class OpEntry(_GraphFileEntry):
    """Without `outputs`, the first output is named after the op."""

    name: Name
    op: Name
    inputs: Annotated[
        list[Annotated[Any, BeforeValidator(_parse_operand)]], BeforeValidator(_to_list)
    ] = Field(default_factory=list)
    outputs: Names | None = None
    attrs: dict[str, Annotated[Any, BeforeValidator(_parse_attribute)]] = Field(
        default_factory=dict
    )
    strategy: Annotated[list[list[PositiveInt]] | None, BeforeValidator(_parse_strategy)] = None

    @property
    def output_names(self) -> list[str]:
        return self.outputs or [self.name]

    @property
    def input_names(self) -> list[str]:
        return [x for x in self.inputs if isinstance(x, str)]


class GraphEntry(_GraphFileEntry):
    description: str = ""
    inputs: dict[Name, Tensor] = Field(default_factory=dict)
    parameters: dict[Name, Tensor] = Field(default_factory=dict)
    ops: list[OpEntry]
    outputs: Names


def validate_graph_file(document: Any, file: str) -> GraphEntry:
    ops = document.get("ops") if isinstance(document, dict) else None
    if isinstance(ops, list) and len(ops) > MAX_OPS:
        raise ShardplanError(f"{file} has {len(ops):,} ops; the limit is {MAX_OPS:,}")
    try:
        graph = GraphEntry.model_validate(document)
    except pydantic.ValidationError as error:
        problems = [_describe_graph_problem(problem, ops, file) for problem in error.errors()[:5]]
        raise ShardplanError("\n".join(problems)) from None
    known = set(list_op_names())
    for entry in graph.ops:
        if entry.op not in known:
            raise ShardplanError(
                f"{file}: op {entry.name!r}: {create_unknown_name_error('op', entry.op, known)}"
            )
    return graph


def _describe_graph_problem(problem: Any, ops: Any, file: str) -> str:
    path = problem["loc"]
    if len(path) < 2 or path[0] != "ops":
        return describe_problem(problem, file)
    name = ops[path[1]].get("name") if isinstance(ops[path[1]], dict) else None
    op = f"op {name!r}" if name else f"op number {path[1] + 1}"
    return describe_problem(problem, f"{file}: {op}", path[2:])
