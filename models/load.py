"""Loads the MODEL argument of the command line."""

from pathlib import Path
from typing import Any

from .._support.documents import read_document
from ..errors import ShardplanError
from .builtin import build_named_model, configure_model
from .factory import load_factory_model
from .graph_model import load_graph_model
from .huggingface import read_config
from .model import Model


def load_model(spec: str, **options: Any) -> Model:
    if design := read_config(spec):
        return configure_model(spec, design, **options)
    file, _, factory = spec.rpartition(":")
    if spec.endswith(".py"):
        raise ShardplanError(f"name the function that returns (fn, args), as in {spec}:build")
    is_graph = Path(spec).suffix.lower() in (".yaml", ".yml", ".json")
    if not is_graph and not file.endswith(".py"):
        return build_named_model(spec, **options)
    if options:
        raise ShardplanError(
            f"--{next(iter(options))} is for built-in models and configs; {spec} sets its own sizes"
        )
    if is_graph:
        document = read_document(spec)
        for key, kind in ("format", "plan"), ("levels", "cluster"):
            if isinstance(document, dict) and key in document:
                raise ShardplanError(
                    f"{spec} is a {kind} file; name a model, and add --{kind} {spec}"
                )
        return load_graph_model(document, Path(spec))
    return load_factory_model(Path(file), factory)
