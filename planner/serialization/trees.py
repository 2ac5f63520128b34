"""Converts pytree structures to built-in containers, for plan files and generated code."""

from typing import Any

from ...jax_compat.tracing import TreeDef


def to_builtin_tree(tree: TreeDef) -> Any:
    """Nests the leaf indices in dicts, lists and tuples. Other containers become tuples."""
    indices = iter(range(tree.num_leaves))

    def convert_tree(tree: TreeDef) -> Any:
        if tree.node_data() is None:
            return next(indices)
        kind, keys = tree.node_data()
        children = [convert_tree(child) for child in tree.children()]
        if kind is dict and all(type(key) in (str, int) for key in keys):
            return dict(zip(keys, children))
        return None if kind is type(None) else children if kind is list else tuple(children)

    return convert_tree(tree)
