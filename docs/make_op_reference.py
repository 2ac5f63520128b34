"""Writes op-reference.md from the registered ops: `python docs/make_op_reference.py`."""

import inspect
import string
import sys
from collections import defaultdict
from pathlib import Path

from shardplan.layouts import TensorType
from shardplan.ops_info import (
    COMPOSITIONS,
    NAMED_OPS,
    PRIMITIVES,
    Cut,
    Factor,
    OpInfo,
    build_named,
    get_op_summaries,
)

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import op_examples
import op_examples_movement

EXAMPLES = op_examples.EXAMPLES | op_examples_movement.EXAMPLES
HEADER = """\
# Op reference

Generated from the op-info classes by `python docs/make_op_reference.py`.
[Ops](ops.md) explains strategies and how to add an op.

An op's inputs come before the semicolon and its attributes after it; `?` marks an optional input.
The rule is that of the op's first example in `tests/`. Dimensions with the same letter are sharded
together, and `_` is never sharded. Sharding a letter listed under *sum* leaves partial sums to
reduce. Sharding one under *exchange* makes the kernel send statistics, candidates, carries or
halos. Sharding any other letter needs no communication.
"""


def format_rule(op: OpInfo) -> str:
    shardable = [factor for factor in op.factors if factor.cut is not Cut.NEVER]
    letters = dict(zip(shardable, string.ascii_lowercase))

    def format_operands(side) -> str:
        subscripts = [
            "".join(letters.get(d, "_") if isinstance(d, Factor) else "_" for d in x) for x in side
        ]
        return ", ".join(subscript or "()" for subscript in subscripts)

    parts = [f"`{format_operands(op.rule.inputs)} -> {format_operands(op.rule.outputs)}`"]
    for kind in (Cut.SUM, Cut.EXCHANGE):
        if matching := [letter for factor, letter in letters.items() if factor.cut is kind]:
            parts.append(f"{kind.name.lower()}: {' '.join(matching)}")
    return "; ".join(parts)


def format_docstring(function) -> str:
    return " ".join((inspect.getdoc(function) or "").split())


def format_table(title: str, columns: str, rows: dict[tuple[str, ...], list[str]]) -> str:
    """`rows` maps cells to op names, so that ops with equal cells share a row."""
    lines = [f"| {', '.join(names)} | {' | '.join(cells)} |" for cells, names in rows.items()]
    rule = "|---" * len(columns.split("|")) + "|"
    return "\n".join([f"## {title}", "", f"| {columns} |", rule, *lines, ""])


def is_built_in(function) -> bool:
    return function.__module__.startswith("shardplan.")


def render_page() -> str:
    classes, compositions, primitives = (defaultdict(list) for _ in range(3))
    for name, summary in get_op_summaries().items():
        if name in COMPOSITIONS and is_built_in(COMPOSITIONS[name]):
            compositions[f"`{summary}`", format_docstring(COMPOSITIONS[name])].append(name)
        elif name in NAMED_OPS and is_built_in(NAMED_OPS[name]):
            arrays, attrs = EXAMPLES[name][0]
            op = build_named(name, [TensorType(x.shape) for x in arrays], attrs)
            classes[f"`{summary}`", format_rule(op), format_docstring(NAMED_OPS[name])].append(name)
    for name, info in sorted(PRIMITIVES.items()):
        if is_built_in(info):
            primitives[(f"`{info.__module__.split('.')[-1]}.{info.__name__}`",)].append(name)
    tables = [
        format_table("Ops with a rule", "Op | Arguments | Rule | Notes", classes),
        format_table("Compositions", "Op | Arguments | Notes", compositions),
        format_table("JAX primitives", "Primitive | Op-info", dict(sorted(primitives.items()))),
    ]
    return "\n".join([HEADER, *tables])


if __name__ == "__main__":
    Path(__file__).with_name("op-reference.md").write_text(render_page())
