"""Presets, cluster files, link costs and calibration."""

import copy
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from paths import ROOT

import shardplan
from shardplan import NoPlanFitsError, ShardplanError
from shardplan._support.documents import read_document
from shardplan.cli import main
from shardplan.cluster import Collective, describe_devices, load_cluster, resolve_memory_limit
from shardplan.cluster.device_discovery import order_for_torus, sort_by_rank
from shardplan.cluster.load import from_preset
from shardplan.cluster.presets import PRESETS
from shardplan.cluster.units import parse_bandwidth, parse_bytes, parse_flops, parse_seconds
from shardplan.cost_model import CostModel
from shardplan.executor.measure import calibration

MINIMAL_CLUSTER = {
    "device": {"flops": 4e14, "memory": 8e10, "memory_bandwidth": 3.35e12},
    "levels": [
        {"size": 4, "bandwidth": 5e10, "latency": 1e-5},
        {"size": 8, "bandwidth": 4.5e11, "latency": 3e-6},
    ],
}


@pytest.mark.parametrize(
    "parse, texts, value",
    [
        (parse_bytes, ["80GB", "80 gb", "80G", "8e10", "80\N{NO-BREAK SPACE}GB", ".08TB"], 8e10),
        (parse_bytes, ["16GiB", "16 gib", "16384Mi"], 2**34),
        (parse_bandwidth, ["400Gb/s", "400 Gbps", "400gbit/s", "50GB/s", "50 GB / s", 5e10], 5e10),
        (parse_flops, ["989 TFLOP/s", "989TFLOPS", "989 tflops", "0.989 PFLOP/s"], 989e12),
        (parse_seconds, ["3us", "3 \N{MICRO SIGN}s", "3000ns", "0.003 ms", "3e-6"], 3e-6),
    ],
)
def test_common_unit_notations_are_parsed(parse, texts, value):
    assert [parse(text, "it") for text in texts] == [value] * len(texts)


@pytest.mark.parametrize(
    "part, key, value, message",
    [
        ("device", "memory", "80Gb", "a small b means bits"),
        ("device", "memory", True, "device.memory is True"),
        ("device", "memory_bandwidth", "3,350 GB/s", "without commas"),
        ("device", "flops", "989 GB/s", "such as 989 TFLOP/s"),
        ("device", "flops", float("nan"), "positive number"),
        ("device", "memroy", 1, "device: unknown key 'memroy'; did you mean 'memory'"),
        ("device", "dtype_flops", {"flaot32": 1}, "did you mean 'float32'"),
        ("device", "matmul_efficiency", 75, "a fraction of the peak"),
        ("device", "fused_attention", "maybe", "true or false"),
        ("level", "bandwidth", "400G", r"levels\[0\].bandwidth is '400G'"),
        ("level", "bandwidth", "400gb/s", r"50GB/s \(bytes\) or 400Gb/s \(bits\)"),
        ("level", "efficiency", None, "efficiency is None; give a positive"),
        ("level", "torus", 4, "torus: should be a valid list, but is 4"),
        ("level", "latency", -1, "non-negative"),
        ("level", "size", 0, "an integer"),
        ("level", "size", 2**19, "product of the levels' sizes"),
        ("level", "torus", [2, 3], "holds 6 units, but the level's size is 4"),
        ("level", "wraps", [True], "the torus has 0 axes"),
    ],
)
def test_a_bad_entry_is_named(part, key, value, message):
    description = copy.deepcopy(MINIMAL_CLUSTER)
    (description["device"] if part == "device" else description["levels"][0])[key] = value
    with pytest.raises(ShardplanError, match=message):
        load_cluster(description)


@pytest.mark.parametrize(
    "cluster, message",
    [("h10:8", "did you mean 'h100'"), ("h100:-8", "is -8"), ("absent.yaml", "cannot read")],
)
def test_a_bad_cluster_ends_a_command_with_status_2(cluster, message, capsys):
    assert main(["plan", "gpt2-tiny", "--cluster", cluster]) == 2
    assert message in capsys.readouterr().err


def test_the_file_in_the_docs_loads_as_windows_saves_it(tmp_path):
    page = (ROOT / "docs" / "clusters.md").read_text()
    text = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]
    (tmp_path / "ours.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    cluster = load_cluster(tmp_path / "ours.yaml")
    assert (cluster.name, cluster.devices) == ("ours.yaml", 32)
    assert [level.bandwidth for level in cluster.levels] == [50e9, 450e9]
    assert [cluster.device.get_peak_flops(t) for t in ("bfloat16", "float32")] == [989e12, 494.5e12]


@pytest.mark.parametrize("name", PRESETS)
def test_a_cluster_is_written_back_as_plain_json(name):
    for count in (1, 12, 512, 17920):
        cluster = load_cluster(f"{name}:{count}")
        assert cluster.devices == count
        assert load_cluster(json.loads(json.dumps(cluster.to_dict(), allow_nan=False))) == cluster


def test_yaml_scalars_and_merges_read_as_stored_files_expect(tmp_path):
    def read_yaml(text):
        (tmp_path / "x.yaml").write_text(text)
        return read_document(tmp_path / "x.yaml")

    scalars = "[1e-5, 010, 1_000, 0x8, 0b1, on, 2024-01-01, 1:30, =, ~]"
    assert read_yaml(scalars) == [
        1e-5,
        10,
        1000,
        "0x8",
        "0b1",
        "on",
        "2024-01-01",
        "1:30",
        "=",
        None,
    ]
    merged = read_yaml("[&a {x: 1, y: 2}, &b {<<: *a, y: 3}, {<<: *b, x: 4}]")
    assert merged[1:] == [{"x": 1, "y": 3}, {"x": 4, "y": 3}]
    with pytest.raises(ShardplanError, match="'y' appears twice"):
        read_yaml("[&a {x: 1}, {<<: *a, y: 2, y: 3}]")


def test_a_plain_dict_costs_latency_plus_bytes_over_bandwidth():
    cluster = load_cluster(MINIMAL_CLUSTER)
    assert cluster.to_dict() == {"name": "custom", **MINIMAL_CLUSTER}
    cost = CostModel(cluster).estimate_collective(Collective.ALL_REDUCE, 8e9, [2, 8])
    assert cost == pytest.approx((1.3e-5, 14e9 / 4.5e11 + 1e9 / 5e10, 15e9))


@pytest.mark.parametrize("name", ["h100:64", "tpu-v5p:512", "tpu-v6e:512"])
def test_costs_are_affine_in_bytes(name):
    cluster = load_cluster(name)
    members = [level.size for level in cluster.levels]
    for kind in Collective:
        one_byte, one_gigabyte = (
            CostModel(cluster).estimate_collective(kind, n, members) for n in (1, 1e9)
        )
        assert one_gigabyte.seconds == pytest.approx(
            one_byte.latency + 1e9 * one_byte.transfer_seconds
        )


def test_a_torus_sends_along_every_axis_that_a_group_spans():
    def compute_bandwidth(kind, members, **overrides):
        level = {"size": 256, "bandwidth": 1, "latency": 0, "torus": [16, 16], **overrides}
        cost = CostModel(load_cluster({**MINIMAL_CLUSTER, "levels": [level]})).estimate_collective(
            kind, 1, [members]
        )
        return cost.wire_bytes / cost.transfer_seconds

    assert [compute_bandwidth(Collective.ALL_GATHER, n) for n in (4, 16, 256)] == pytest.approx(
        [1, 2, 4]
    )
    assert compute_bandwidth(Collective.ALL_GATHER, 256, wraps=[False, False]) == pytest.approx(2)
    assert compute_bandwidth(Collective.ALL_TO_ALL, 256) == pytest.approx(0.5, rel=0.01)
    assert load_cluster("tpu-v5e:128").levels[0].wraps == (False, True)


def make_fake_devices(kind, processes, slices, **overrides):
    """Returns one fake device per pair of process index and slice index."""
    shared = {"device_kind": kind, "platform": "tpu" if "TPU" in kind else "gpu", **overrides}
    shared["memory_stats"] = lambda: {"bytes_limit": 7e9}
    return [
        SimpleNamespace(id=i, process_index=process, slice_index=slice_index, **shared)
        for i, (process, slice_index) in enumerate(zip(processes, slices, strict=True))
    ]


RANKS = np.arange(16)


@pytest.mark.parametrize(
    "kind, processes, slices, name, sizes",
    [
        ("NVIDIA H100 80GB HBM3", RANKS // 4, RANKS // 4, "h100:16", [4, 4]),
        ("NVIDIA H100 80GB HBM3", RANKS, RANKS // 8, "h100:16", [2, 8]),
        ("NVIDIA H100 80GB HBM3", RANKS, RANKS % 2, "h100:16", [2, 8]),
        ("NVIDIA H100 80GB HBM3", RANKS // 4, RANKS * 0, "h100:16", [4, 4]),
        ("TPU v5 lite", RANKS // 4, RANKS * 0, "tpu-v5e:16", [16]),
        ("TPU v5", RANKS // 4, RANKS // 8, "tpu-v5p:16", [2, 8]),
        ("TPU v6 lite", RANKS // 4, RANKS * 0, "tpu-v6e:16", [16]),
    ],
)
def test_levels_follow_hosts_and_tpu_slices(kind, processes, slices, name, sizes):
    cluster = describe_devices(sort_by_rank(make_fake_devices(kind, processes, slices)))
    assert (cluster.name, [level.size for level in cluster.levels]) == (name, sizes)
    assert resolve_memory_limit(None, cluster) == 7e9
    assert cluster.device.fused_attention is (None if "TPU" in kind else True)


@pytest.mark.parametrize(
    "kind, name, links",
    [
        ("NVIDIA A100-SXM4-40GB", "a100", "NVLink"),
        ("NVIDIA A100-PCIE-40GB", "a100-pcie", "PCIe"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie", "PCIe"),
        ("NVIDIA H100 PCIe", "h100-pcie", "PCIe"),
        ("NVIDIA H100 NVL", "h100-nvl", "PCIe"),
        ("NVIDIA H200 NVL", "h200-nvl", "PCIe"),
        ("NVIDIA L4", "l4", "PCIe"),
        ("NVIDIA L40S", "l40s", "PCIe"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090", "PCIe"),
    ],
)
def test_each_gpu_model_has_its_own_links(kind, name, links):
    cluster = describe_devices(make_fake_devices(kind, [0, 0], [0, 0]))
    assert (cluster.name, cluster.levels[0].name) == (f"{name}:2", links)


@pytest.mark.parametrize("capability, fused", [("8.6", True), ("7.5", None), ("gfx942", None)])
def test_an_unknown_gpu_has_no_nvlink(capability, fused):
    with pytest.warns(match="no preset for NVIDIA RTX A1000"):
        devices = make_fake_devices(
            "NVIDIA RTX A1000", [0, 0], [0, 0], compute_capability=capability
        )
        cluster = describe_devices(devices)
    assert (cluster.levels[0].name, cluster.device.fused_attention) == ("PCIe", fused)


def test_each_axis_of_a_tpu_mesh_runs_along_the_torus():
    ranks = np.arange(256)
    devices = make_fake_devices("TPU v5p", ranks // 4, ranks // 128, core_on_chip=0)
    for device in devices:
        device.coords = np.unravel_index(device.id % 128, (8, 4, 4))[::-1]
    mesh = np.array(order_for_torus(devices, (2, 16, 8))).reshape(2, 16, 8)
    assert [{x.slice_index for x in part.flat} for part in mesh] == [{0}, {1}]
    # In the order of their ids, eight consecutive devices would form a 4 x 2 block.
    assert all(len({x.coords[:2] for x in row}) == 1 for row in mesh.reshape(-1, 8))


def test_a_preset_takes_a_network_speed_and_a_node_size():
    cluster = load_cluster("RTX4090:8, network=1.25e9, node=2")
    assert [(x.size, x.bandwidth) for x in cluster.levels] == [(4, 1.25e9), (2, 16e9)]
    assert from_preset("h100,network=100Gb/s", 16).levels[0].bandwidth == 12.5e9
    for text, message in [
        ("h100:16,network=12.5", "only 12.5 per second; add a unit"),
        ("h100:16,network=100G", "bytes.*bits"),
        ("h100:16,node=3", "does not divide 16"),
        ("h100:1,024", "the settings are as in"),
    ]:
        with pytest.raises(ShardplanError, match=message):
            load_cluster(text)


def test_the_default_limit_follows_jaxs_memory_fraction(monkeypatch):
    for name in "PYTHON_CLIENT_MEM_FRACTION", "CLIENT_MEM_FRACTION", "PYTHON_CLIENT_ALLOCATOR":
        monkeypatch.delenv(f"XLA_{name}", raising=False)
    limits = [
        resolve_memory_limit(None, load_cluster(x))
        for x in ("h100:8", "tpu-v5e:8", MINIMAL_CLUSTER)
    ]
    assert limits == [60e9, 16 * 2**30, 80e9]
    x = jax.ShapeDtypeStruct((70_000, 125_000), "float32")
    with pytest.raises(NoPlanFitsError, match=r"76 GB, set XLA_PYTHON_CLIENT_MEM_FRACTION=0.95"):
        shardplan.plan(jnp.sin, x, cluster="h100:1")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".95")
    assert shardplan.plan(jnp.sin, x, cluster="h100:1").memory_limit == 76e9
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
    assert resolve_memory_limit(None, load_cluster("h100:8")) == 80e9


@pytest.mark.parametrize(
    "dtype, slowdown",
    [
        ("float64", 989 / 67),
        ("complex64", 8),
        ("complex128", 4 * 989 / 67),
        ("int8", 0.5),
        ("float8_e5m2", 0.5),
    ],
)
def test_a_matmul_runs_at_its_dtypes_rate(dtype, slowdown):
    def estimate_seconds(dtype):
        x = jax.ShapeDtypeStruct((16384, 16384), jnp.dtype(dtype))
        return shardplan.plan(jax.lax.dot, x, x, cluster="h100:1").compute_seconds

    with jax.enable_x64(True):
        assert estimate_seconds(dtype) / estimate_seconds("bfloat16") == pytest.approx(
            slowdown, rel=0.03
        )


def test_clusters_load_without_jax():
    code = (
        "import sys, shardplan.cluster as c; c.load_cluster('h100:8'); print('jax' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_calibration_writes_a_file_that_loads(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(calibration, "_MAX_BUFFER_BYTES", 2**16)
    monkeypatch.setattr(calibration, "_MIN_SECONDS", 0)
    monkeypatch.setattr(calibration, "_CHAIN_LENGTH", 2)
    assert main(["calibrate", "--devices", "2", "--out", str(tmp_path / "no" / "c.yaml")]) == 2
    assert main(["calibrate", "--devices", "2", "--out", str(tmp_path / "c.yaml"), "--json"]) == 0
    printed, saved = json.loads(capsys.readouterr().out), load_cluster(tmp_path / "c.yaml")
    assert saved.devices == 2
    assert saved.device.flops == pytest.approx(printed["device"]["flops"], rel=0.01)
    assert saved.levels[0].bandwidth == pytest.approx(printed["levels"][0]["bandwidth"], rel=0.01)
    assert saved.levels[0].latency == pytest.approx(printed["levels"][0]["latency"], rel=0.01)
