"""The base class of op-infos that wrap another op-info, and inherit its semantics by delegation."""

import functools
import inspect
from dataclasses import fields
from typing import Any

from .base import OpInfo, Shard


class OpWrapper(OpInfo):
    """Delegates every public member of `OpInfo` to `wrapped_op`, unless a subclass overrides it.

    The delegates are generated from `OpInfo` and its bases, so they include members added later.
    Members marked `@final` are derived from other members, and are not delegated.
    """

    @property
    def wrapped_op(self) -> OpInfo:
        raise NotImplementedError

    def lift_shard(self, shard: Shard) -> Shard:
        """The shard of `wrapped_op` that corresponds to a shard of this op."""
        raise NotImplementedError


def list_delegated_members() -> list[str]:
    """The names of the methods, properties and class variables that an op-info may override."""
    field_names = {field.name for field in fields(OpInfo)}
    return [
        name
        for name in dir(OpInfo)
        if not name.startswith("_") and name not in field_names and not _is_final(name)
    ]


def _is_final(name: str) -> bool:
    member = getattr(OpInfo, name)
    function = getattr(member, "fget", None) or getattr(member, "func", member)
    return getattr(function, "__final__", False)


def _make_delegate(name: str) -> Any:
    if not inspect.isfunction(getattr(OpInfo, name)):
        attribute = functools.cached_property(lambda self: getattr(self.wrapped_op, name))
        attribute.__set_name__(OpWrapper, name)
        return attribute

    def call_wrapped(self: OpWrapper, *args: Any, **kwargs: Any) -> Any:
        lifted = [self.lift_shard(x) if isinstance(x, Shard) else x for x in args]
        return getattr(self.wrapped_op, name)(*lifted, **kwargs)

    return call_wrapped


for _name in list_delegated_members():
    setattr(OpWrapper, _name, _make_delegate(_name))
