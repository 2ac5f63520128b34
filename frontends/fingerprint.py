"""A digest of a jaxpr, independent of how the jaxpr is converted to a graph.

Plan files store the digest, so it must not change between releases.
"""

import hashlib
from typing import Any

from jax.extend.core import Literal


def compute_fingerprint(jaxpr: Any) -> str:
    """Covers primitives, types, dataflow and integer params; not names, locations or constants."""
    return _hash_jaxpr(jaxpr, {})


def _hash_jaxpr(jaxpr: Any, digests: dict[int, str]) -> str:
    if id(jaxpr) in digests:
        return digests[id(jaxpr)]
    indices: dict[Any, int] = {}

    def define_variables(variables: Any) -> list[Any]:
        for variable in variables:
            indices[variable] = len(indices)
        return [(x.aval.shape, x.aval.dtype.name) for x in variables]

    def index_atoms(atoms: Any) -> list[int]:
        return [-1 if isinstance(atom, Literal) else indices[atom] for atom in atoms]

    lines: list[Any] = [define_variables([*jaxpr.constvars, *jaxpr.invars])]
    for equation in jaxpr.eqns:
        settings = [
            (name, text)
            for name, value in sorted(equation.params.items())
            if (text := _format_param(value, digests))
        ]
        inputs = index_atoms(equation.invars)
        lines.append(
            (equation.primitive.name, settings, inputs, define_variables(equation.outvars))
        )
    lines.append(index_atoms(jaxpr.outvars))
    digests[id(jaxpr)] = hashlib.sha256(repr(lines).encode()).hexdigest()[:32]
    return digests[id(jaxpr)]


def _format_param(value: Any, digests: dict[int, str]) -> str:
    if isinstance(value, int):
        return str(int(value))
    if isinstance(value, tuple | list):
        return f"({','.join([_format_param(item, digests) for item in value])})"
    return _hash_jaxpr(value, digests) if hasattr(value, "eqns") else ""
