"""Every public JAX primitive has a rule, or is documented as having none."""

import re

import jax
from jax import lax
from paths import ROOT

from shardplan.ops_info import PRIMITIVES

PAGE = ROOT / "docs" / "split-axes.md"


def read_documented_primitives():
    """The names in the first column of the table of primitives without a rule."""
    section = PAGE.read_text().split("## Primitives without a rule")[1].split("\n## ")[0]
    cells = re.findall(r"^\|(.*?)\|", section, re.MULTILINE)
    return set(re.findall(r"`(.+?)`", "".join(cells)))


def test_every_primitive_has_a_rule_or_is_documented():
    modules = lax, lax.linalg, jax.random
    public = {getattr(m, name).name for m in modules for name in dir(m) if name.endswith("_p")}
    assert len(public) > 100
    assert public - set(PRIMITIVES) - read_documented_primitives() == set()


def test_no_primitive_with_a_rule_is_documented_as_having_none():
    assert read_documented_primitives() & set(PRIMITIVES) == set()
