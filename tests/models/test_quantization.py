"""8-bit matmuls scale each activation row by its own maximum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import check_parallelized, sample_normal

import shardplan
from shardplan.frontends.signature import Function
from shardplan.models.model import Model
from shardplan.models.quantization import quantize_model


def quantize_matmul(matmul, weight, x, format):
    """Returns the quantized function and its arguments."""

    def run_forward(params, x):
        # The last matmul counts as the output layer, which is not quantized.
        return matmul(x, params["weight"]), jnp.ones((1, 2)) @ params["head"]

    args = {"weight": weight, "head": sample_normal(2, 2)}, x
    model = quantize_model(Model("matmul", Function(run_forward), args, lambda: args), format)
    return lambda *args: model.function.fn(*args)[0], model.make_args()


@pytest.mark.parametrize("format, tolerance", [("int8", 0.02), ("fp8", 0.06)])
@pytest.mark.parametrize(
    "equation, weight_shape",
    [("abk,kn->abn", (64, 32)), ("akb,nk->abn", (32, 64)), ("kab,bkn->abn", (3, 64, 32))],
)
def test_row_error_is_independent_of_magnitude(equation, weight_shape, format, tolerance):
    rows = sample_normal(4, 3, 64) * np.logspace(-12, 12, 12, dtype=np.float32).reshape(4, 3, 1)
    rows[0, 1] = 0
    rows[1, 2, 5] *= 1e4
    x, weight = np.einsum(f"abk->{equation[:3]}", rows), sample_normal(*weight_shape, seed=1)
    fn, args = quantize_matmul(lambda x, w: jnp.einsum(equation, x, w), weight, x, format)
    expected = np.einsum(equation, x, weight, dtype=np.float64)
    row_errors = np.linalg.norm(jax.jit(fn)(*args) - expected, axis=-1)
    assert np.all(row_errors <= tolerance * np.linalg.norm(expected, axis=-1))


@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_activation_propagates_to_its_row_only(format, value):
    x = sample_normal(2, 8)
    x[0, 3] = value
    fn, args = quantize_matmul(jnp.matmul, sample_normal(8, 4), x, format)
    assert np.isfinite(jax.jit(fn)(*args)).tolist() == [[False] * 4, [True] * 4]


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_result_is_independent_of_contraction_sharding(format):
    x = sample_normal(8, 1024) * np.logspace(-2, 2, 1024, dtype=np.float32)
    fn, args = quantize_matmul(jnp.matmul, sample_normal(1024, 16), x, format)

    def run_forward(params, x):
        weight = params["weight"] | {"values": shardplan.shard(params["weight"]["values"], (1, 4))}
        return fn(params | {"weight": weight}, shardplan.shard(x, (1, 4)))

    plan = check_parallelized(run_forward, *args, sizes=(4,), tolerance=1e-6)
    operands = [
        kernel.inputs[0] for kernel, _ in plan.schedule.iter_kernels() if kernel.node.op.is_matmul
    ]
    assert [operand.nbytes for operand in operands] == [8 * 1024 // 4]
