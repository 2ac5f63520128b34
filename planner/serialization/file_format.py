"""The plan file schema. Every later release must read versions 1 and 2 as defined here."""

import hashlib
import json
import re
import sys
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ...errors import ShardplanError
from ...layouts import Axes, DeviceMatrix, Layout, Shape

FORMAT, VERSION = "shardplan-plan", 2
MAX_AXES = 8
_TYPE_PATTERN = r"^([\w<>]+)\[((?:\d+,)*\d+|)\]$"
TypeText = Annotated[str, Field(pattern=_TYPE_PATTERN)]  # As in `float32[64,32]`.
AxisName = Annotated[str, Field(pattern=r"^\w+$")]


class _Record(pydantic.BaseModel, frozen=True, extra="forbid"):
    pass


class PlanMetrics(_Record, frozen=True):
    """Each field is copied from the `Plan` attribute of the same name."""

    step_seconds: NonNegativeFloat
    compute_seconds: NonNegativeFloat
    comm_seconds: NonNegativeFloat
    wire_bytes: NonNegativeFloat
    peak_bytes: NonNegativeInt
    gap: float
    search_seconds: NonNegativeFloat
    fallbacks: dict[str, int]
    recomputed_seconds: NonNegativeFloat = 0


class LeafRecord(_Record, frozen=True):
    """An argument or a result. `kept` is its storage layout.

    In a pipeline it is sharded over `stages` along `stage_dim`, or replicated if that is None.
    """

    name: str
    type: TypeText
    layout: str
    kept: str | None = None
    weak: bool = False  # Weakly typed, like a Python scalar.
    stages: tuple[NonNegativeInt, ...] = ()
    stage_dim: NonNegativeInt | None = None


class OpRecord(_Record, frozen=True):
    """An op's layouts. `reads` names its producers; `takes` and `gives` are its operand types."""

    op: str
    reads: tuple[str, ...]
    takes: tuple[TypeText, ...]
    gives: tuple[TypeText, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    kept: tuple[str | None, ...] = ()

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.op, self.reads, self.takes, self.gives


class SavedRewrites(_Record, frozen=True):
    """The decisions of the passes. `recomputed` lists op positions as (first, count) ranges.

    Positions are valid only for the same graph. Otherwise `even_bytes` is the memory budget.
    """

    simplified: bool = False
    undoes_checkpoints: bool = False
    keeps_duplicates: bool = False
    unrolled: tuple[NonNegativeInt, ...] = ()
    microbatches: PositiveInt = 1
    sinks_weights: bool = False
    loss_chunks: PositiveInt = 1
    turn: NonNegativeInt = 0
    recomputed: tuple[tuple[NonNegativeInt, Annotated[int, Field(gt=0, le=2**24)]], ...] = ()
    even_bytes: NonNegativeFloat = 0


class SavedPipeline(_Record, frozen=True):
    """`cuts` are the depths at which the chunks after the first begin."""

    stages: Annotated[int, Field(ge=2)]
    chunks: PositiveInt
    schedule: Literal["1F1B", "zero-bubble"]
    as_megatron: bool = False
    has_backward: bool
    cuts: tuple[PositiveInt, ...]


class PlanDocument(_Record, frozen=True):
    """`ops` lists each distinct op once, and `order` has their indices in program order."""

    format: Literal["shardplan-plan"]
    version: Literal[2]
    written_by: dict[str, str]
    fingerprint: str
    checksum: str = ""
    figures: PlanMetrics
    cluster: dict[str, Any]
    memory_limit: PositiveFloat
    memory_target: PositiveFloat  # The search's target peak, which bounds buckets and overlap.
    mesh: Annotated[list[tuple[AxisName, PositiveInt]], Field(min_length=1, max_length=MAX_AXES)]
    padding: list[tuple[PositiveInt, PositiveInt]]
    retained_bytes: NonNegativeFloat  # The budget for idle gathered copies.
    may_use_rings: bool = False
    rewrites: SavedRewrites = SavedRewrites()
    pipeline: SavedPipeline | None = None  # If set, `mesh` is the mesh of one stage.
    argument_tree: str
    result_tree: str
    arguments: list[LeafRecord]
    results: list[LeafRecord]
    ops: list[OpRecord]
    order: list[NonNegativeInt]

    def compute_checksum(self) -> str:
        """Hashes the decisions, to distinguish an edited file from one of an older release."""
        decision_keys = {
            "mesh",
            "padding",
            "arguments",
            "results",
            "ops",
            "order",
            "rewrites",
            "pipeline",
        }
        text = json.dumps(
            self.model_dump(include=decision_keys, exclude_defaults=True), sort_keys=True
        )
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def to_json(self) -> str:
        """JSON with a line for each argument, result and op."""

        def format_field(key: str, value: Any) -> str:
            if key in ("arguments", "results", "ops") and value:
                lines = [json.dumps(record) for record in value]
            elif key == "order" and value:
                lines = [json.dumps(value[i : i + 24])[1:-1] for i in range(0, len(value), 24)]
            else:
                return json.dumps(value)
            return "[\n    " + ",\n    ".join(lines) + "\n  ]"

        fields = self.model_dump(exclude_defaults=True).items()
        return (
            "{\n"
            + ",\n".join(f'  "{k}": {format_field(k, value)}' for k, value in fields)
            + "\n}\n"
        )


def validate_document(data: Any, source_name: str) -> PlanDocument:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ShardplanError(
            f'{source_name} is not a plan file: it lacks "format": "{FORMAT}"; make one with '
            "plan.save or `shardplan plan --out`"
        )
    if isinstance(version := data.get("version"), int) and not 1 <= version <= VERSION:
        raise ShardplanError(
            f"{source_name} has format version {version}, but this release reads versions "
            f"1 to {VERSION}; upgrade shardplan, or plan again"
        )
    try:
        document = PlanDocument.model_validate(_from_version_1(data) if version == 1 else data)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise ShardplanError(f"{source_name}: {key}: {problem['msg']}; restore the file") from None
    if max(document.order, default=-1) >= len(document.ops):
        raise ShardplanError(
            f"{source_name}: order names op {max(document.order)}, but there are "
            f"{len(document.ops)}; restore the file"
        )
    return document


def _from_version_1(data: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has no rewrites, and retains all idle copies or, if `thrifty`, none."""
    fields = {key: value for key, value in data.items() if key != "thrifty"}
    if isinstance(thrifty := data.get("thrifty"), bool):
        fields["retained_bytes"] = 0 if thrifty else sys.float_info.max
    return fields | {"version": 2}


def parse_type(text: str) -> tuple[Shape, str]:
    dtype, _, sizes = text.removesuffix("]").partition("[")
    return tuple(int(size) for size in sizes.split(",") if size), dtype


def parse_layout(text: str, type_text: str, matrix: DeviceMatrix) -> Layout:
    """Parses text such as `[x*y, -]+z`. Raises ValueError if it is invalid for `type_text`."""
    if not (parts := re.fullmatch(r"\[([^\]]*)\]((?:\+\w+)*)", text.replace(" ", ""))):
        raise ValueError(f"{text!r} is not a layout such as '[x*y, -]'")
    unused = {matrix.names[axis]: axis for axis in matrix.axes}

    def consume_axes(names: list[str]) -> Axes:
        if len(set(names) & unused.keys()) < len(names):
            raise ValueError(f"{text} must name only axes of the mesh {matrix}, each at most once")
        return tuple(unused.pop(name) for name in names)

    entries = parts[1].split(",") if parts[1] else []
    dims = tuple(() if entry == "-" else consume_axes(entry.split("*")) for entry in entries)
    layout = Layout(dims, tuple(sorted(consume_axes(parts[2].split("+")[1:]))))
    shape, _ = parse_type(type_text)
    if len(dims) != len(shape) or not layout.can_shard(shape, matrix):
        raise ValueError(f"{text} does not shard {type_text} evenly on the mesh {matrix}")
    return layout
