"""Reading and solving IOPDDL files, good and bad."""

import copy
import gzip
import json

import pytest

from shardplan.errors import NoPlanFitsError, ShardplanError
from shardplan.planner.solver import json_rows
from shardplan.planner.solver.iopddl import FORBIDDEN, solve_file

PROBLEM = {
    "name": 'brackets [1, 2] and a " in a name',
    "nodes": {
        "intervals": [[0, 4], [2, 6], [3, 3]],
        "costs": [[1, 9], [2, 5, 7], [0, 4]],
        "usages": [[8, 2], [8, 4, 1], [99, 99]],
    },
    "edges": {"nodes": [[0, 1], [2, 1]], "costs": [[0, 1, 2, 3, 4, 5], [0, FORBIDDEN, 9, 1, 1, 1]]},
    "usage_limit": 12,
}
TEXT = json.dumps({"problem": PROBLEM}).encode()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "problem.json"


def solve_bytes(path, data):
    path.write_bytes(data)
    return solve_file(path)


def encode_with_change(key_path, value):
    problem = parent = copy.deepcopy(PROBLEM)
    for key in key_path[:-1]:
        parent = parent[key]
    parent[key_path[-1]] = value
    return json.dumps({"problem": problem}).encode()


@pytest.mark.parametrize(
    "data",
    [
        TEXT,
        gzip.compress(TEXT),
        json.dumps({"problem": PROBLEM}, indent=2, sort_keys=True).encode(),
    ],
    ids=["plain", "gzipped", "indented"],
)
@pytest.mark.parametrize("chunk", [1, 7, 10**6])
def test_any_spelling_gives_the_optimum(path, data, chunk, monkeypatch):
    monkeypatch.setattr(json_rows, "_CHUNK_BYTES", chunk)
    solution = solve_bytes(path, data)
    assert (solution.choices, solution.cost, solution.peak) == ([0, 1, 1], 12, 12)
    assert 11 <= solution.lower_bound <= 12


def test_no_limit(path):
    assert solve_bytes(path, TEXT.replace(b', "usage_limit": 12', b"")).cost == 3


def test_cost_is_exact_beyond_floats(path):
    data = encode_with_change(("nodes", "costs", 2), [10**17 + 1, FORBIDDEN])
    solution = solve_bytes(path, data.replace(b'"usage_limit": 12', b'"usage_limit": 3'))
    assert solution.cost == 10**17 + 1 + 9 + 7 + 5 + 9


@pytest.mark.parametrize("data", [TEXT, gzip.compress(TEXT)], ids=["plain", "gzipped"])
def test_every_truncation_is_named(path, data):
    for length in range(2, len(data)):
        with pytest.raises(ShardplanError, match="truncated"):
            solve_bytes(path, data[:length])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "the file is empty"),
        (b"hello", "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[" * 10**5 + b"]" * 10**5, "not valid JSON"),
        (TEXT.replace(b'"usages":', b'"usages"'), "not valid JSON after the key 'costs'"),
        (gzip.compress(TEXT)[:-8] + bytes(8), "gzip data is damaged"),
        (b"[]", "the key 'problem' is missing"),
        (TEXT.replace(b"usages", b"usage"), "the key 'problem.nodes.usages' is missing"),
        (encode_with_change(("nodes", "costs"), 3), "nodes.costs must be a list of lists"),
        (
            encode_with_change(("nodes", "costs", 1), []),
            r"nodes.costs\[1\] must be a non-empty list",
        ),
        (encode_with_change(("nodes", "costs", 1), [2, 5.5, 7]), "64-bit integer but found '5.5'"),
        (
            encode_with_change(("nodes", "costs", 1), [2, 10**19, 7]),
            "64-bit integer but found '10+'",
        ),
        (encode_with_change(("nodes", "costs", 1), [2, -5, 7]), "cannot be negative, found -5"),
        (
            encode_with_change(("nodes", "usages"), [[1, 1]]),
            "costs has 3 entries but nodes.usages has 1",
        ),
        (encode_with_change(("nodes", "usages", 1), [1]), "node 1 has 3 costs but 1 usages"),
        (
            encode_with_change(("nodes", "intervals", 2), [1]),
            "interval of node 2 must be 2 numbers",
        ),
        (encode_with_change(("edges", "nodes", 1), [2, 3]), "edge 1 joins nodes 2 and 3"),
        (
            encode_with_change(("edges", "costs", 0), [0, 1]),
            "edge 0 has 2 costs, .* 2 x 3 strategies",
        ),
        (encode_with_change(("usage_limit",), "12"), "usage_limit must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file_names_the_cause(path, data, message):
    with pytest.raises(ShardplanError, match=f"problem.json: .*{message}"):
        solve_bytes(path, data)


def test_missing_file(path):
    with pytest.raises(ShardplanError, match="cannot be read: No such file"):
        solve_file(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            encode_with_change(("usage_limit",), 2),
            "usage_limit is 2, but the lowest-usage .* needs 3",
        ),
        (
            encode_with_change(("edges", "costs", 0), [FORBIDDEN] * 6),
            "every solution has a forbidden cost",
        ),
        (
            encode_with_change(("edges", "costs", 0), [0] + [FORBIDDEN] * 5),
            "usage_limit is 12, and .* is 16",
        ),
    ],
    ids=["memory", "forbidden", "both"],
)
def test_infeasible_file_names_the_cause(path, data, message):
    with pytest.raises(NoPlanFitsError, match=f"infeasible: {message}"):
        solve_bytes(path, data)


@pytest.mark.parametrize(
    ("limit", "data"),
    [
        ("MAX_BYTES", b" " * 2000),
        ("MAX_BYTES", gzip.compress(b" " * 2000)),
        ("MAX_ROW_BYTES", b"[" + b"0," * 1000),
        ("MAX_OUTLINE_BYTES", b"[" + b"[]," * 1000),
        ("MAX_NUMBERS", b"[" + b"0," * 1000 + b"0]"),
    ],
    ids=["plain", "gzipped", "row", "liveness", "numbers"],
)
def test_oversized_file_is_refused(path, limit, data, monkeypatch):
    monkeypatch.setattr(json_rows, limit, 1000)
    with pytest.raises(ShardplanError, match="too large: the limit is 1,000"):
        solve_bytes(path, data)
