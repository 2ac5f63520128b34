"""A graph file as a model."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..frontends.file_schema import validate_graph_file
from ..frontends.graph_file import to_function
from ..frontends.roles import Role
from ..frontends.signature import Function
from .model import Model
from .seeding import fill_shapes


def load_graph_model(document: Any, path: Path) -> Model:
    graph = validate_graph_file(document, str(path))
    groups = graph.inputs, graph.parameters
    shapes = tuple(
        {name: jax.ShapeDtypeStruct(x.shape, jnp.dtype(x.dtype)) for name, x in group.items()}
        for group in groups
    )

    def make_args() -> tuple[Any, ...]:
        args, rng = fill_shapes(shapes), np.random.default_rng(1)
        for group, arrays in zip(groups, args):
            for name, x in sorted(group.items()):
                if x.range:
                    values = rng.uniform(*x.range, x.shape)
                    is_integer = not jnp.issubdtype(x.dtype, jnp.inexact)
                    arrays[name] = np.asarray(np.floor(values) if is_integer else values, x.dtype)
        return args

    function = Function(to_function(graph, str(path)))
    return Model(path.name, function, shapes, make_args, roles=(Role.BATCH, Role.WEIGHTS))
