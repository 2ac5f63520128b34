"""Device formats, and what their padding costs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardplan import ShardplanError
from shardplan.layouts import TensorType
from shardplan.layouts.formats import FORMATS, device_shape, padded_bytes


@pytest.mark.parametrize(
    ("format", "host", "device"),
    [
        ("NHWC", (2, 3, 5, 7), (2, 5, 7, 3)),
        ("NHWC", (3, 5), (1, 5, 1, 3)),
        ("HWCN", (2, 3, 5, 7), (5, 7, 3, 2)),
        ("NC1HWC0", (2, 17, 5, 7), (2, 2, 5, 7, 16)),
        ("NC1HWC0", (), (1, 1, 1, 1, 16)),
        ("FracZ", (33, 17, 5, 7), (70, 3, 16, 16)),
        ("FRACTAL_NZ", (2, 17, 33), (2, 3, 2, 16, 16)),
        ("FRACTAL_NZ", (32,), (32,)),
        ("FRACTAL_NZ", (1,), (1,)),
        ("C1HWNCoC0", (2, 17, 5, 7), (2, 5, 7, 2, 16, 16)),
        ("NDC1HWC0", (2, 17, 3, 5, 7), (2, 3, 2, 5, 7, 16)),
        ("NDC1HWC0", (17, 3), (1, 3, 2, 1, 1, 16)),
        ("TPU_8x128", (2, 9, 128), (2, 2, 1, 8, 128)),
        ("TPU_8x128", (129,), (2, 128)),
    ],
)
def test_device_shape(format, host, device):
    assert device_shape(format, host) == device


def test_sharding_within_a_tile_saves_no_memory():
    full, narrow, short = TensorType((64, 128)), TensorType((64, 16)), TensorType((8, 128))
    assert padded_bytes("TPU_8x128", narrow) == padded_bytes("TPU_8x128", full) == full.nbytes
    assert padded_bytes("TPU_8x128", short) == padded_bytes(None, narrow) == full.nbytes // 8


@pytest.mark.parametrize(("format", "shape"), [("FRACTAL_NZ", (17,)), ("NC1HWC0", (3,) * 5)])
def test_a_shape_that_a_format_cannot_hold_is_stored_plain(format, shape):
    with pytest.raises(ShardplanError, match=f"{format} cannot hold the shape"):
        device_shape(format, shape)
    assert padded_bytes(format, TensorType(shape)) == TensorType(shape).nbytes


@given(st.sampled_from(list(FORMATS)), st.lists(st.integers(0, 200), max_size=6))
def test_padding_never_shrinks(format, shape):
    tensor = TensorType(tuple(shape), np.dtype("float16"))
    assert padded_bytes(format, tensor) >= tensor.nbytes


def test_unknown_format_suggests_the_nearest():
    with pytest.raises(ShardplanError, match="did you mean 'FRACTAL_NZ'"):
        device_shape("fractalnz", (4, 4))
