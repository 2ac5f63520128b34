"""One op-info class per family of ops. Importing a family registers its ops."""

from ..cluster import Collective
from ..layouts import Exchange
from . import effects, structural
from .base import Fusion, OpInfo, Shard
from .families.indexing import gather, one_hot, row_updates, scatter, sparse_optimizers
from .families.math import (
    cumulative,
    elementwise,
    fourier,
    general_reduce,
    linear_algebra,
    matmul,
    ragged,
    reduce,
    selection,
    sorting,
    unique,
)
from .families.movement import (
    cropping,
    data,
    dynamic_slicing,
    rearranging,
    remapping,
    resizing,
    shapes,
)
from .families.nn import (
    attention_cudnn,
    block_sparse,
    compositions,
    convolutions,
    normalization,
    pooling,
)
from .families.random import sampling, sources
from .families.user import collectives, custom, pallas
from .inference import Inferred, infer, iter_valid_strategies
from .registry import (
    COMPOSITIONS,
    NAMED_OPS,
    PRIMITIVES,
    build_named,
    call_composition,
    composition,
    from_kernel,
    get_op_summaries,
    list_op_names,
    named,
    primitive,
)
from .rule import Cut, Disjoint, Factor, Rule, Uncut, factors
from .shard import Implementation
from .strategy import Strategy
