"""The web page: complete, self-contained, small, and safe from a model's names."""

import json
import re
from html.parser import HTMLParser

import jax
import jax.numpy as jnp
import pytest
from harness import make_slow_cluster

import shardplan
from shardplan.cli import main
from shardplan.layouts import DeviceMatrix, Layout
from shardplan.report.charts import build_tiling
from shardplan.report.plan_summary import summarize_collectives

HOSTILE = "</script><b onclick=alert(1)>\"'&amp;{{ 7 * 7 }}"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data.strip())


def plan_layers(layers):
    def run_program(x, weights):
        for w in weights:
            x = shardplan.shard(jnp.tanh(x @ shardplan.shard(w, (4, 1))), (1, 4))
        return x

    x = jax.ShapeDtypeStruct((32, 32), "float32")
    return shardplan.plan(run_program, x, [x] * layers, cluster=make_slow_cluster(4))


@pytest.mark.parametrize("command", ["plan", "simulate"])
def test_names_from_the_model_stay_text(tmp_path, capsys, command):
    model, cluster, out = (tmp_path / name for name in ("<i>.py", "<u>.json", "out.html"))
    cluster.write_text(json.dumps(make_slow_cluster(2)))
    model.write_text(
        "import numpy as np\n"
        "def make():\n"
        f"    return lambda p: (p[{HOSTILE!r}] ** 2).sum(), ({{{HOSTILE!r}: np.ones((8, 8))}},)\n"
    )
    assert main([command, f"{model}:make", "--cluster", str(cluster), "--html", str(out)]) == 0
    source = out.read_text()
    page = Page(source)
    assert f"p[{HOSTILE!r}]" in page.texts and "<i>.py:3" in page.texts
    assert not {"script", "i", "u"} & set(page.tags)
    assert not {"onclick", "src", "href"} & page.attributes
    assert not re.search(r"url\(|@import|https?:", source)
    assert "Comparison with standard recipes" in page.texts


def test_a_notebook_shows_every_section_and_every_collective():
    plan = plan_layers(3)
    page = Page(plan._repr_html_())
    sections = "Timeline", "Memory over the step", "Tensor shardings", "Collectives"
    assert set(sections) <= set(page.texts) and "html" not in page.tags
    rows = summarize_collectives(plan)
    assert rows and all({row["kind"], row["source"]} <= set(page.texts) for row in rows)


def test_the_page_does_not_grow_with_the_layers():
    hundred, more = (len(Page(shardplan.to_html(plan_layers(n))).tags) for n in (100, 200))
    assert more < 1.1 * hundred < 1500


def test_a_plan_that_does_nothing_has_a_page():
    assert "0 s" in Page(shardplan.to_html(shardplan.plan(lambda: (), cluster="h100:2"))).texts


def test_tiles_name_the_devices_that_hold_them():
    buffer = plan_layers(1).schedule.program.arguments[0]
    buffer.layout, matrix = Layout(((2,), (0,))), DeviceMatrix((16, 3, 2))
    diagram = build_tiling("x", buffer, matrix)
    assert diagram["tiles"] == [[0, 6, 12, 18, 24, 30, None, 90], [1, 7, 13, 19, 25, 31, None, 91]]
    assert (diagram["slice"], diagram["copies"]) == ([16, 2], 3)
