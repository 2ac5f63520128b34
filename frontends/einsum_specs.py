"""Parses the einsum spec of a custom op, such as `"b s d, d -> b s d"`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import ShardplanError, create_unknown_name_error
from ..ops_info.families.user.custom import EinsumTerms

_ELLIPSIS = "..."


class EinsumSpec(NamedTuple):
    inputs: EinsumTerms
    outputs: EinsumTerms
    unsharded: frozenset[str]
    location: str  # The prefix of error messages.

    @classmethod
    def from_text(cls, text: str, whole: str, location: str) -> "EinsumSpec":
        if not isinstance(text, str) or text.count("->") != 1 or not isinstance(whole, str):
            raise ShardplanError(
                f"{location}: cannot read {text!r} with whole={whole!r}; write them as in "
                "'b d, d -> b d' and whole='d'"
            )
        inputs, outputs = (
            tuple(tuple(term.split()) for term in side.split(",")) for side in text.split("->")
        )
        for term in (*inputs, *outputs):
            if len({*term}) < len(term) or not all(
                x.isidentifier() or x == _ELLIPSIS for x in term
            ):
                raise ShardplanError(
                    f"{location}: cannot read {' '.join(term)!r}; give each dimension its own "
                    "name, with spaces between"
                )
        letters, unsharded = (
            {x for term in (*inputs, *outputs) for x in term},
            whole.replace(",", " ").split(),
        )
        if unknown := [x for x in unsharded if x not in letters]:
            raise ShardplanError(
                f"{location}: in whole, {create_unknown_name_error('letter', unknown[0], letters)}"
            )
        return cls(inputs, outputs, frozenset(unsharded), location)

    def bind_shapes(
        self, arguments: Sequence[Any], results: Sequence[Any]
    ) -> tuple[EinsumTerms, EinsumTerms, frozenset[str], dict[str, int]]:
        """Returns inputs, outputs and unsharded letters with `...` expanded, and letter sizes."""
        sizes: dict[str, tuple[int, str]] = {}
        sides = []
        for role, terms, avals in (
            ("argument", self.inputs, arguments),
            ("result", self.outputs, results),
        ):
            if len(terms) != len(avals):
                raise ShardplanError(
                    f"{self.location}: the spec names {len(terms)} {role}s, but there are "
                    f"{len(avals)}"
                )
            labels = [f"{role} {i}" for i in range(len(terms))]
            sides.append(tuple(map(self._expand_ellipsis, terms, avals, labels)))
            for term, aval, label in zip(sides[-1], avals, labels):
                for letter, size in zip(term, aval.shape):
                    if (first := sizes.setdefault(letter, (size, label)))[0] != size:
                        raise ShardplanError(
                            f"{self.location}: {letter} is {first[0]} in {first[1]}, but {size} in "
                            f"{label}; give them different letters, and name those in whole"
                        )
        is_ellipsis_unsharded = _ELLIPSIS in self.unsharded
        unsharded = self.unsharded | {
            x for x in sizes if is_ellipsis_unsharded and x.startswith(_ELLIPSIS)
        }
        return sides[0], sides[1], unsharded, {x: size for x, (size, _) in sizes.items()}

    def _expand_ellipsis(self, term: tuple[str, ...], aval: Any, label: str) -> tuple[str, ...]:
        """The dimensions of `...` are numbered from the right, as they would broadcast."""
        expanded = term
        if _ELLIPSIS in term:
            start, count = term.index(_ELLIPSIS), aval.ndim - len(term) + 1
            expanded = (*term[:start], *(f"...[{i}]" for i in range(-count, 0)), *term[start + 1 :])
        if len(expanded) != aval.ndim:
            raise ShardplanError(
                f"{self.location}: {label} has the shape {list(aval.shape)}, but the spec names "
                f"{len(expanded)} dimensions for it, {' '.join(term)!r}; put spaces between names"
            )
        return expanded
