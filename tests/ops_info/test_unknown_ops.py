"""An op without a rule costs the FLOPs that XLA counts, or else those of a matmul."""

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

from shardplan.layouts import TensorType
from shardplan.ops_info.structural import ReplicatedOp

MATRIX = TensorType((1024, 1024), jnp.dtype("float32"))


def count_flops(apply):
    return ReplicatedOp([MATRIX], [MATRIX], apply).flops()


def test_xla_counts_the_flops_of_lowerable_ops():
    cube = Primitive("cube")
    cube.def_abstract_eval(lambda x: x)
    mlir.register_lowering(cube, mlir.lower_fun(lambda x: x @ x @ x, multiple_results=False))
    assert count_flops(cube.bind) == pytest.approx(4 * 1024**3)
    assert count_flops(jnp.negative) == MATRIX.size


def test_an_opaque_kernel_costs_as_much_as_a_matmul():
    assert count_flops(jax.ffi.ffi_call("unheard_of", jax.ShapeDtypeStruct(*MATRIX))) == 2 * 1024**3
