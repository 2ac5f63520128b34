"""Sizes above a documented limit exit with status 2, and sizes at the limit are planned."""

import itertools
import json

import numpy as np
import pytest

from shardplan.cli import main
from shardplan.device_kernels.attention.formulas import Band

HUGE = 10**23
MODEL = "gpt2-tiny --cluster h100:2"


def run_command(arguments, capsys):
    status = main([*arguments.split(), "--json"])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "arguments, message",
    [
        *(
            (f"plan {MODEL} --{option} {HUGE}", f"{option} is {HUGE}")
            for option in ("seq", "batch", "layers", "microbatches", "stages", "lora", "prompt")
        ),
        (f"plan {MODEL} --seq {2**28 + 1}", "--seq is 268435457; give a value from 1 to 268435456"),
        (f"plan {MODEL} --mode decode --seq {2**31}", "--seq is 2147483648"),
        (f"plan gpt2 --devices {HUGE}", "--devices is"),
        (f"plan gpt2 --cluster h100:{HUGE}", "device count of cluster"),
        pytest.param(f"plan gpt2 --cluster h100:{'9' * 5000}", "device count", id="5000 digits"),
        (f"simulate {MODEL} --sweep 8,{HUGE}", "--sweep is"),
        (f"run {MODEL} --steps {HUGE}", "--steps is"),
        (f"op ReLU --shape 0x{HUGE} --devices 2", "--shape is"),
        (f"op MatMul --shape {2**40}x1 1x{2**40} --devices 2", "output 0 is"),
        (f"op Split --shape {2**40} --attr output_num={2**40} --devices 2", "output_num is"),
        (f"plan {MODEL} --mode serve --batch {2**40} --seq {2**20}", "lower --batch or --seq"),
        (f"plan {MODEL} --batch {2**40} --seq {2**16}", "lower --batch or --seq"),
        (f"plan {MODEL} --batch {2**20} --microbatches {2**20} --stages 2", "microbatches x"),
        (f"simulate {MODEL} --batch {2**30} --recipe pp=2", "1073741824 microbatches"),
    ],
)
def test_size_above_limit_is_refused(arguments, message, capsys):
    status, output = run_command(arguments, capsys)
    assert status == 2 and message in output["error"]


@pytest.mark.parametrize(
    "document, message",
    [
        ({"model_type": "llama", "head_dim": 2**24, "num_attention_heads": 2**24}, "dot_general"),
        (
            {
                "inputs": {"x": [2**31 - 1, 1], "w": [1, 2**31 - 1]},
                "ops": [{"name": "y", "op": "MatMul", "inputs": ["x", "w"]}],
                "outputs": ["y"],
            },
            "op 'y'",
        ),
    ],
)
def test_overflowing_product_in_file_is_refused(document, message, tmp_path, capsys):
    (path := tmp_path / "model.json").write_text(json.dumps(document))
    status, output = run_command(f"plan {path} --cluster h100:2", capsys)
    assert status == 2 and message in output["error"] and "bytes per tensor" in output["error"]


@pytest.mark.parametrize(
    "sizes",
    [f"--batch {2**40}", f"--mode prefill --seq {2**28}", f"--mode decode --seq {2**31 - 1}"],
)
def test_size_at_limit_is_planned(sizes, capsys):
    arguments = f"plan gpt2-tiny --cluster h100:1 --layers 1 --memory-limit 1e30 {sizes}"
    status, output = run_command(arguments, capsys)
    assert status == 0 and output["peak_bytes"] > 1e12


def test_band_area_equals_the_count_of_unmasked_scores():
    for query_count, key_count in (3, 5), (5, 3), (4, 4):
        distances = np.subtract.outer(np.arange(query_count), np.arange(key_count))
        for min_distance, max_distance in itertools.combinations_with_replacement(range(-7, 8), 2):
            expected = np.sum((min_distance <= distances) & (distances <= max_distance))
            assert Band(min_distance, max_distance).count_scores(query_count, key_count) == expected
