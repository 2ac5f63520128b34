"""Generates code that runs without shardplan: partition rules, or an exported program's loader.

Every name from the model is emitted as a string literal, which prevents code injection.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from ..cluster import format_bytes, format_seconds
from ..executor.measure.plain_jit import Trial, rank_rules
from ..frontends.roles import Roles
from ..jax_compat.tracing import TreeDef
from ..planner.placement import select_devices
from ..planner.plan import Plan
from ..planner.recipes.jit_layouts import list_candidate_rules
from ..planner.recipes.partition_rules import PartitionRules, list_leaf_paths

_RULES = '''\
import re

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

devices = sorted(jax.devices(), key=lambda device: device.process_index)
mesh = Mesh(np.array(devices[:{count}]).reshape({sizes}), {axes})

RULES = [  # The first rule that matches an array's path applies. A path is like {example!a}.
{rules}
]


def shardings(name, tree):
    def get_sharding(keys, _):
        path = "/".join([name, *(jax.tree_util.keystr([key], simple=True) for key in keys)])
        return NamedSharding(mesh, next(spec for rule, spec in RULES if re.search(rule, path)))

    return jax.tree.map_with_path(get_sharding, tree)


def jit(fn, *args):
    """`args` are the function's traced arguments, or their shapes."""
    inputs = tuple(map(shardings, {names!a}, args))
    return jax.jit(fn, in_shardings=inputs, out_shardings={results}, donate_argnums={donated})
'''
_LOADER = """\
import jax
import numpy as np
from jax.sharding import Mesh

with open({path!a}, "rb") as file:
    program = jax.export.deserialize(bytearray(file.read()))
devices = sorted(jax.devices(), key=lambda device: device.process_index)
mesh = Mesh(np.array(devices[:{count}]).reshape({sizes}), {axes})
in_shardings, out_shardings = program.in_shardings_jax(mesh), program.out_shardings_jax(mesh)
step = jax.jit(
    program.call,
    in_shardings=program.in_tree.unflatten(in_shardings)[0],
    out_shardings=program.out_tree.unflatten(out_shardings),
    donate_argnums={donated},
    compiler_options={{  # The predicted time and memory assume these options.
{options}
    }},
)
"""


def to_code(plan: Plan, roles: Roles = None, devices: Sequence[Any] | None = None) -> str:
    """Generates partition rules for plain `jax.jit`, as `shardplan plan --code` does.

    Args:
        plan: The plan to approximate.
        roles: The role of each argument, such as "weights". Inferred by default.
        devices: Real or compile-only devices to compile candidate rules for. Defaults to as many
            local devices as the plan has.

    Returns:
        Python source that defines `mesh`, `RULES` and `jit(fn, *args)`.

    Raises:
        ShardplanError: If `roles` is invalid, or the default devices are unavailable.
    """
    devices = devices or select_devices(plan.cluster.devices)
    return generate_best_rules(plan, roles, devices, lambda _: None)[0]


def generate_best_rules(
    plan: Plan, roles: Roles, devices: Sequence[Any], progress: Callable[[str], None]
) -> tuple[str, list[Trial]]:
    """Returns the code of the best candidate rules, and the trials of all candidates."""
    if not devices or plan.traced.graph.meshes or plan.typed_shardings:
        reason = "the function names a mesh of its own" if devices else "there are too many devices"
        name, first = next(iter(list_candidate_rules(plan, roles).items()))
        return (
            f"# From {name}. They were not compiled, since {reason}.\n{_format_rules(plan, first)}",
            [],
        )
    trials, kind = rank_rules(plan, roles, devices, progress), devices[0].platform
    platform = (
        "CPU devices, which widen 16-bit types" if kind == "cpu" else f"these {kind.upper()}s"
    )
    return _format_cost_comment(plan, trials, platform) + _format_rules(
        plan, trials[0].rules
    ), trials


def _format_rules(plan: Plan, rules: PartitionRules) -> str:
    paths, (arguments, matrix) = (
        list_leaf_paths(plan.traced),
        (_list_argument_leaves(plan), rules.matrix),
    )
    return _RULES.format(
        count=matrix.devices,
        sizes=matrix.sizes,
        axes=matrix.names,
        example="/".join(max(paths, key=len, default=()))[:40],
        rules="\n".join(
            f"    ({_format_pattern(rule)}, {_format_spec(spec)})," for rule, spec in rules.rules
        ),
        names=tuple(paths[leaves[0]][0] if leaves else "" for leaves in arguments),
        results=_format_out_shardings(plan, plan.traced.result_tree, 0),
        donated=_list_donated_arguments(plan),
    )


def _format_cost_comment(plan: Plan, trials: Sequence[Trial], platform: str) -> str:
    """Returns a table of `trials`, best first, followed by the plan."""
    rows = [(t.name, t.cost.step_seconds, t.cost.wire_bytes, t.peak_bytes) for t in trials]
    rows.append(
        ("the plan, under parallelize", plan.step_seconds, plan.wire_bytes, plan.peak_bytes)
    )
    width = max(len(name) for name, *_ in rows)
    lines = [
        f"Compiled under plain jax.jit for {platform}.",
        "The rules below are the first row. Figures are per device, and times are modelled.",
        f"{'':{width}}{'step':>10}{'sent':>10}{'memory':>10}",
        *(
            f"{name:{width}}{format_seconds(seconds):>10}{format_bytes(sent):>10}"
            f"{format_bytes(peak):>10}{'  over the limit' * (peak > plan.memory_limit)}"
            for name, seconds, sent, peak in rows
        ),
        "Rules omit fused attention, recomputation, microbatches and stages. --export keeps them.",
    ]
    return "".join(f"# {line}\n" for line in lines)


def generate_loader(plan: Plan, path: str, options: dict[str, Any], is_flat: bool) -> str:
    return _LOADER.format(
        path=path,
        count=plan.matrix.devices,
        sizes=plan.matrix.sizes,
        axes=plan.matrix.names,
        donated=tuple(sorted(plan.graph.donated)) if is_flat else _list_donated_arguments(plan),
        options="\n".join(f"        {key!r}: {value!r}," for key, value in options.items()),
    )


def _list_argument_leaves(plan: Plan) -> list[list[int]]:
    """Returns the leaf indices of each traced argument."""
    tree = plan.traced.argument_tree
    return list(map(jax.tree.leaves, tree.unflatten(range(tree.num_leaves))))


def _list_donated_arguments(plan: Plan) -> tuple[int, ...]:
    return tuple(
        i for i, leaves in enumerate(_list_argument_leaves(plan)) if plan.graph.donated & {*leaves}
    )


def _format_out_shardings(plan: Plan, tree: TreeDef, start: int) -> str:
    """A result that updates a state argument has its sharding. XLA chooses the others."""
    leaves, trees = [*range(start, start + tree.num_leaves)], plan.traced.argument_tree.children()
    for i, argument_leaves in enumerate(_list_argument_leaves(plan)):
        if (
            leaves
            and trees[i] == tree
            and [plan.graph.state.get(x) for x in argument_leaves] == leaves
        ):
            return f"inputs[{i}]"
    kind, keys = tree.node_data() or (None, None)
    if kind not in (tuple, list, dict) or not all(type(key) in (str, int) for key in keys or ()):
        return "None"
    children = []
    for child in tree.children():
        children.append(_format_out_shardings(plan, child, start))
        start += child.num_leaves
    if set(children) <= {"None"}:
        return "None"
    if kind is dict:
        return f"{{{', '.join(f'{key!a}: {child}' for key, child in zip(keys or (), children))}}}"
    items = ", ".join(children)
    return f"[{items}]" if kind is list else f"({items}{',' * (len(children) == 1)})"


def _format_pattern(pattern: str) -> str:
    is_plain = pattern.isascii() and pattern.isprintable() and '"' not in pattern
    return f'r"{pattern}"' if is_plain else ascii(pattern)


def _format_spec(spec: PartitionSpec) -> str:
    return f"P({', '.join(map(repr, spec))})"
