"""Device formats: the padded shapes in which accelerators store a tensor."""

import math
from collections.abc import Callable, Sequence

from ..errors import ShardplanError, create_unknown_name_error
from .layout import Shape, TensorType

_BLOCK_SIZE = 16


def _count_blocks(size: int, block: int = _BLOCK_SIZE) -> int:
    return -(-size // block)


def _make_image_format(rank: int, arrange: Callable[..., Shape]) -> Callable[[Shape], Shape | None]:
    """A format of NCHW or NCDHW tensors. A shorter shape starts at C: [a, b] is [1, a, b, 1]."""

    def convert_shape(shape: Shape) -> Shape | None:
        if len(shape) > rank:
            return None
        return arrange(*(shape if len(shape) == rank else (1, *shape, *[1] * rank)[:rank]))

    return convert_shape


def _to_fractal_nz(shape: Shape) -> Shape | None:
    if len(shape) < 2:
        return shape if shape and (shape[0] == 1 or shape[0] % _BLOCK_SIZE == 0) else None
    return (
        *shape[:-2],
        _count_blocks(shape[-1]),
        _count_blocks(shape[-2]),
        _BLOCK_SIZE,
        _BLOCK_SIZE,
    )


def _to_tpu_tiles(shape: Shape) -> Shape:
    """The last two dimensions are stored in 8 x 128 tiles, and a vector in rows of 128."""
    if len(shape) < 2:
        return (_count_blocks(math.prod(shape), 128), 128)
    return (*shape[:-2], _count_blocks(shape[-2], 8), _count_blocks(shape[-1], 128), 8, 128)


# Each maps a host shape to the device shape, or to None if the format does not support it.
FORMATS: dict[str, Callable[[Shape], Shape | None]] = {
    "NHWC": _make_image_format(4, lambda n, c, h, w: (n, h, w, c)),
    "HWCN": _make_image_format(4, lambda n, c, h, w: (h, w, c, n)),
    "NC1HWC0": _make_image_format(4, lambda n, c, h, w: (n, _count_blocks(c), h, w, _BLOCK_SIZE)),
    "FracZ": _make_image_format(
        4, lambda n, c, h, w: (_count_blocks(c) * h * w, _count_blocks(n), _BLOCK_SIZE, _BLOCK_SIZE)
    ),
    "FRACTAL_NZ": _to_fractal_nz,
    "C1HWNCoC0": _make_image_format(
        4, lambda n, c, h, w: (_count_blocks(c), h, w, n, _BLOCK_SIZE, _BLOCK_SIZE)
    ),
    "NDC1HWC0": _make_image_format(
        5, lambda n, c, d, h, w: (n, d, _count_blocks(c), h, w, _BLOCK_SIZE)
    ),
    "TPU_8x128": _to_tpu_tiles,
}


def _try_convert_shape(format: str, shape: Sequence[int]) -> Shape | None:
    if format not in FORMATS:
        raise create_unknown_name_error("device format", format, FORMATS)
    return FORMATS[format](tuple(shape))


def device_shape(format: str, shape: Sequence[int]) -> Shape:
    """The padded shape in which a device stores a tensor.

    Args:
        format: The name of a device format, a key of `FORMATS`.
        shape: The tensor's logical shape.

    Returns:
        The stored shape.

    Raises:
        ShardplanError: If `format` is unknown or does not support `shape`.

    >>> device_shape("NC1HWC0", (8, 3, 224, 224))
    (8, 1, 224, 224, 16)
    """
    if (stored := _try_convert_shape(format, shape)) is None:
        supported = {
            "FRACTAL_NZ": f"matrices, and vectors of length 1 or a multiple of {_BLOCK_SIZE}",
            "NDC1HWC0": "at most 5 dimensions",
        }.get(format, "at most 4 dimensions")
        raise ShardplanError(f"{format} cannot hold the shape {list(shape)}; it holds {supported}")
    return stored


def padded_bytes(format: str | None, tensor: TensorType) -> int:
    """The device memory that a tensor occupies, including padding.

    Args:
        format: The name of a device format, or None for no padding.
        tensor: The tensor's type. A shape that `format` does not support is stored unpadded.

    Returns:
        The size in bytes.

    Raises:
        ShardplanError: If `format` is unknown.
    """
    stored = _try_convert_shape(format, tensor.shape) if format else None
    return (tensor if stored is None else tensor.shaped(stored)).nbytes
