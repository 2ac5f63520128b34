"""A call's arguments, split as `jax.jit` splits them: static, traced and donated."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import jax

from ..errors import ShardplanError
from ..jax_compat.tracing import TreeDef, get_trace_settings
from .explicit_sharding import AnyMesh, find_caller_mesh, get_typed_sharding
from .host_memory import is_on_host, make_memory_sharding
from .nnx_objects import list_nnx_objects, replace_aliases

Key = int | str  # An argument's position, or its name if it can only be passed by keyword.
Static = tuple[tuple[Key, type, Any], ...]


class Arguments(NamedTuple):
    """A call's arguments. `objects` are its Flax NNX objects; each occurs once in `traced`."""

    keys: tuple[Key, ...]
    traced: tuple[Any, ...]
    static: Static
    objects: list[Any]


class Signature(NamedTuple):
    """The cache key of a plan. `tree` is the structure of the tuple of traced arguments."""

    keys: tuple[Key, ...]
    tree: TreeDef
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    static: Static
    settings: tuple[Any, ...]
    mesh: AnyMesh | None  # The caller's.

    @property
    def is_explicit(self) -> bool:
        """Whether the argument and result types include shardings."""
        return self.mesh is not None and bool(self.mesh.explicit_axes)

    def merge_arguments(self, traced: Sequence[Any]) -> dict[Key, Any]:
        """Returns all arguments by key: `traced` and the static ones."""
        return dict(zip(self.keys, traced)) | {key: value for key, _, value in self.static}


@dataclass(frozen=True)
class Function:
    """A user's function, with `jax.jit`'s options for its arguments and results."""

    fn: Callable[..., Any]
    static_argnums: int | Sequence[int] = ()
    static_argnames: str | Iterable[str] = ()
    donate_argnums: int | Sequence[int] = ()
    donate_argnames: str | Iterable[str] = ()
    in_shardings: Any = None
    out_shardings: Any = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ShardplanError(f"expected a function, but got a {type(self.fn).__name__}")
        kinds = {parameter.kind for parameter in self._parameters.values()}
        for option in "static_arg", "donate_arg":
            for number in _to_list(getattr(self, f"{option}nums")):
                count = len(self._positional_names)
                if inspect.Parameter.VAR_POSITIONAL not in kinds and not -count <= number < count:
                    raise ShardplanError(
                        f"{option}nums names argument {number}, "
                        f"but the function takes {count} by position"
                    )
            for name in _to_list(getattr(self, f"{option}names")):
                if inspect.Parameter.VAR_KEYWORD not in kinds and name not in self._parameters:
                    raise ShardplanError(
                        f"{option}names names {name!r}, "
                        f"but the function takes {', '.join(self._parameters)}"
                    )

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        try:
            return inspect.signature(self.fn).parameters
        except ValueError:  # A builtin.
            return inspect.signature(lambda *args, **kwargs: None).parameters

    @cached_property
    def _positional_names(self) -> list[str]:
        parameters = self._parameters.values()
        return [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]

    def get_argument_name(self, key: Key) -> str:
        if isinstance(key, str):
            return key
        return self._positional_names[key] if key < len(self._positional_names) else f"args[{key}]"

    def _select_keys(
        self, numbers: int | Sequence[int], names: str | Iterable[str], keys: Iterable[Key]
    ) -> set[Key]:
        count = sum(isinstance(key, int) for key in keys)
        selected = {
            self.get_argument_name(n % count if -count <= n < 0 else abs(n))
            for n in _to_list(numbers)
        }
        selected.update(_to_list(names))
        return {key for key in keys if self.get_argument_name(key) in selected}

    def list_donated_arguments(self, signature: Signature) -> list[int]:
        """Returns indices into the traced arguments."""
        keys = [*signature.keys, *(key for key, _, _ in signature.static)]
        selected = self._select_keys(self.donate_argnums, self.donate_argnames, keys)
        return [i for i, key in enumerate(signature.keys) if key in selected]

    def find_donated_leaves(self, signature: Signature) -> set[int]:
        starts = list(accumulate((x.num_leaves for x in signature.tree.children()), initial=0))
        return {
            leaf
            for i in self.list_donated_arguments(signature)
            for leaf in range(starts[i], starts[i + 1])
        }

    def split_call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Signature, tuple[Any, ...]]:
        """Returns the call's signature and its traced arguments."""
        arguments = self.bind_arguments(args, kwargs)
        return self.build_signature(arguments), arguments.traced

    def bind_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Runs on every call, so it does not inspect the arrays."""
        by_key: dict[Key, Any] = dict(enumerate(args))
        if kwargs:
            kwargs = dict(kwargs)
            while (
                len(by_key) < len(self._positional_names)
                and self._positional_names[len(by_key)] in kwargs
            ):
                by_key[len(by_key)] = kwargs.pop(self._positional_names[len(by_key)])
            by_key.update(sorted(kwargs.items()))
        static = tuple(
            (key, type(by_key[key]), self._check_hashable(key, by_key.pop(key)))
            for key in self._static_keys(tuple(by_key))
        )
        traced = tuple(by_key.values())
        objects = list_nnx_objects(traced)
        return Arguments(
            tuple(by_key), replace_aliases(traced) if objects else traced, static, objects
        )

    @cached_property
    def _static_keys(self) -> Callable[[tuple[Key, ...]], list[Key]]:
        def select_static(keys: tuple[Key, ...]) -> list[Key]:
            selected = self._select_keys(self.static_argnums, self.static_argnames, keys)
            return [key for key in keys if key in selected]

        return cache(select_static)

    def _check_hashable(self, key: Key, value: Any) -> Any:
        try:
            hash(value)
        except TypeError:
            raise ShardplanError(
                f"the static argument {self.get_argument_name(key)} is a {type(value).__name__}, "
                "which cannot be hashed; pass a tuple or a frozen object"
            ) from None
        return value

    def build_signature(self, arguments: Arguments) -> Signature:
        leaves, tree = jax.tree.flatten(arguments.traced)
        types = []
        for index, leaf in enumerate(leaves):
            try:
                types.append(to_abstract_array(leaf))
            except TypeError:
                raise ShardplanError(
                    f"the argument {self.list_leaf_names(arguments.keys, tree)[index]} is a "
                    f"{type(leaf).__name__}, not an array; name it in static_argnums, or close "
                    "over it"
                ) from None
        mesh = find_caller_mesh((x.sharding for x in types), self.out_shardings)
        keys, static = arguments.keys, arguments.static
        return Signature(keys, tree, tuple(types), static, get_trace_settings(), mesh)

    def build_traced_parameters(self, signature: Signature) -> inspect.Signature:
        names = (re.sub(r"\W", "", self.get_argument_name(key)) for key in signature.keys)
        only = inspect.Parameter.POSITIONAL_ONLY
        return inspect.Signature([inspect.Parameter(name, only) for name in names])

    def list_leaf_names(self, keys: Sequence[Key], tree: TreeDef) -> list[str]:
        """Returns names such as `params['layers'][0]['w']`."""
        paths = [
            path for path, _ in jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))
        ]
        return [
            self.get_argument_name(keys[path[0].idx]) + jax.tree_util.keystr(path[1:])
            for path in paths
        ]

    def call_with_traced(self, signature: Signature, traced: Sequence[Any]) -> Any:
        by_key = signature.merge_arguments(traced)
        args = [by_key[key] for key in sorted(key for key in by_key if isinstance(key, int))]
        return self.fn(*args, **{key: x for key, x in by_key.items() if isinstance(key, str)})


def _to_list(option: Any) -> list[Any]:
    return [option] if isinstance(option, int | str) else list(option or ())


def to_abstract_array(leaf: Any) -> jax.ShapeDtypeStruct:
    """The result has a sharding only if `leaf` is explicitly sharded or in host memory."""
    aval = jax.typeof(leaf)
    return to_shape_struct(
        aval, get_typed_sharding(leaf, aval) or make_memory_sharding(is_on_host(aval))
    )


def to_shape_struct(aval: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)
