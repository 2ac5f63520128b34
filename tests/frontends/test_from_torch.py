"""A module computes in JAX what it computes in PyTorch, gradients included."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, make_slow_cluster, sample_normal
from hypothesis import given, settings
from hypothesis import strategies as st

import shardplan
from shardplan import ShardplanError
from shardplan.report.attention import summarize_attention

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Call(nn.Module):
    def __init__(self, function, shape=(4, 6)):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.from_numpy(sample_normal(*shape)))

    def forward(self, *args):
        return self.function(self.weight * 1, *args)


def assert_as_in_torch(module, *args):
    """Compares the first output, and the gradients of a weighted sum of it."""
    expected = module(*map(torch.from_numpy, args))
    expected = expected[0] if isinstance(expected, tuple) else expected
    cotangent = sample_normal(*expected.shape, seed=1)
    expected.backward(torch.from_numpy(cotangent))
    apply, params = shardplan.from_torch(module)

    @jax.jit
    def compute_value_and_gradients(params, *args):
        actual, pullback = jax.vjp(lambda p: jax.tree.leaves(apply(p, *args))[0], params)
        return actual, pullback(cotangent)[0]

    grads = {name: x.grad.numpy() for name, x in module.named_parameters()}
    assert_same(compute_value_and_gradients(params, *args), (expected.detach().numpy(), grads))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient * ctx.saved_tensors[0], None


apply_reversed = Reversed.apply  # Bound before any trace starts.


class ScaleInPlace(torch.autograd.Function):
    """Returns its modified argument, and a second result that has no gradient."""

    boxed_grads_call = True

    @staticmethod
    def forward(x, factor=2.0):
        return x.mul_(factor), x.cos()

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.factor = inputs[1]
        ctx.mark_dirty(inputs[0])
        ctx.mark_non_differentiable(outputs[1])
        ctx.set_output_grad_dtype(torch.float32, None)

    @staticmethod
    def backward(ctx, gradients):
        return -ctx.factor * gradients[0] + gradients[1], None


def scale_in_place(x):
    scaled, cosine = ScaleInPlace.apply(x, factor=3.0)
    return x * cosine + scaled


def apply_without_gradient(x):
    with torch.no_grad():
        rounded = apply_reversed(x, 3.0)
    return x * rounded


def return_checkpoint_argument(x):
    same, sine = torch.utils.checkpoint.checkpoint(lambda y: (y, y.sin()), x, use_reentrant=True)
    return same * sine


def clamp_at_bounds(x):
    """Each of `value`, `low` and `high` is 0 or 1, in every combination."""
    bits = torch.tensor([[index >> bit & 1 for index in range(8)] for bit in range(3)])
    value, low, high = (x - x.detach()).view(3, 8) + bits
    bounds = (low, high), (low, None), (None, high), (0, 1), (0, None), (None, 1), (-1, 2), (1, 0)
    clamped = [value.clamp(*pair) for pair in bounds]
    return torch.stack([*clamped, value.clamp_min(low), value.clamp_max(1), F.hardtanh(value)])


def evaluate_at_breakpoints(x):
    """Piecewise functions where they have no derivative, so that each library has a convention."""
    points = torch.tensor([-3, -1, -0.5, 0, 0.5, 1, 3, 6]).repeat(3)
    value = (x - x.detach()).flatten() + points
    other = value.roll(8)  # Equal to `value`, but with other gradients.
    activations = "relu relu6 leaky_relu elu selu celu hardsigmoid hardswish hardshrink softshrink"
    results = [getattr(F, name)(value) for name in activations.split()]
    results += [f(value, other) for f in (torch.maximum, torch.minimum, torch.fmax, torch.fmin)]
    for loss in F.l1_loss, F.smooth_l1_loss, F.huber_loss:
        results.append(loss(value, torch.zeros(24), reduction="none"))
    ties = value.view(3, 8)
    reductions = ties.amax(0), ties.amin(0), ties.max()[None], F.max_pool1d(ties.T, 3).flatten()
    results += [ties.cummax(0).values.flatten(), ties.cummin(0).values.flatten()]
    results.append(F.adaptive_max_pool1d(ties.T, 1).flatten())
    return torch.cat([*results, F.threshold(value, 1, 2), value.abs(), *reductions])


def scale_without_gradient(x):
    with torch.no_grad():
        scale = x.abs().max()
        x[0].mul_(2)
    return x * scale + x.data * x.detach()


def unsqueeze_in_place(x):
    row = x[1]
    x.unsqueeze_(0).mul_(3)
    return x + row


def write_through_masks(x):
    x[x > 1] = 0
    x[:, torch.arange(6) % 2 == 0] += 1
    x[x[:, 0] > 1] = torch.arange(6.0)
    return x.masked_scatter((x[:, :1] > 1).expand_as(x), x.flip(0))


def check_and_slice(x):
    assert x.isfinite().all(), "not finite"
    if not (x < 100).all() or x.max() > 100:
        raise ValueError
    return x[: int(torch.arange(3).sum())]


def compute_packed_ctc(x):
    labels = (x[:2, :3].detach() * 2).long().clamp(-1, 2)
    log_probs, lengths = x.repeat(2, 1).view(8, 2, 3).log_softmax(-1), (labels > 0).sum(1)
    return F.ctc_loss(log_probs, labels.masked_select(labels > 0), torch.tensor([8, 7]), lengths)


def attend_with_left_padding(x):
    mask = torch.ones(4, 4).tril().bool() & (x[:, 0] != x[0, 0])
    return F.scaled_dot_product_attention(x[None], x[None].cos(), x[None].sin(), mask)


FUNCTIONS = {
    "no_grad and detach": scale_without_gradient,
    "custom gradient": lambda x: Reversed.apply(x, 3.0),
    "custom gradient through an alias": lambda x: apply_reversed(x, factor=3.0),
    "custom gradient under no_grad": apply_without_gradient,
    "custom gradient in place": scale_in_place,
    "checkpoint that returns its argument": return_checkpoint_argument,
    "non-reentrant checkpoint": lambda x: torch.utils.checkpoint.checkpoint(
        apply_reversed, x, 3.0, use_reentrant=False
    ),
    "breakpoints": evaluate_at_breakpoints,
    "clamp at its bounds": clamp_at_bounds,
    "checkpoint": lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=True),
    "shape changed in place": unsqueeze_in_place,
    "masked writes": write_through_masks,
    "checks and constants": check_and_slice,
    "ctc": compute_packed_ctc,
    "query with no key": attend_with_left_padding,
    "strides": lambda x: x.T[1:].as_strided((2, 3), (6, 2)) + x.T.unfold(0, 3, 2)[:, 0],
    "ties": lambda x: (y := x.round()).abs() + (x - x.detach() + y).clamp(0, 1).max(0).values,
    "norm of zero": lambda x: (x * torch.arange(4)[:, None]).norm(dim=1),
    "grouped deconvolution": lambda x: F.conv_transpose1d(x, x.view(4, 2, 3), stride=2, groups=2),
    "scatter": lambda x: x.scatter(1, x.argsort(1)[:3, :2], x[:3, :2].cos()),
    "gather": lambda x: x.gather(0, x.argsort(0)[:2]),
    "bags": lambda x: F.embedding_bag(torch.tensor([0, 3, 3, 1]), x, torch.tensor([0, 1, 1])),
    "padding row": lambda x: F.embedding(torch.tensor([0, 2, 2]), x, padding_idx=2),
    "loss": lambda x: F.cross_entropy(x, torch.tensor([1, -100, 5, 0]), label_smoothing=0.1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_pytorchs(name):
    assert_as_in_torch(Call(FUNCTIONS[name]))


VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[1:] if len(x) > 1 else x,
    lambda x: x[None].permute(*range(1, x.ndim + 1), 0),
    lambda x: x.reshape(-1),
    lambda x: x.contiguous(),
    lambda x: x[..., ::2],
    lambda x: x[0] if x.ndim > 1 else x,
]


@settings(max_examples=12)
@given(*[st.lists(st.sampled_from(VIEWS), max_size=3)] * 2)
def test_a_write_reaches_just_the_views_that_share_its_memory(to_written, to_read):
    def run_program(x):
        written = read = x
        for view in to_written:
            written = view(written)
        for view in to_read:
            read = view(read)
        written.mul_(3).add_(1)
        return torch.cat([x.flatten(), read.flatten()])

    assert_as_in_torch(Call(run_program))


def test_types_are_promoted_as_in_pytorch():
    def run_program(x):
        half, integers = x.bfloat16(), x.int()
        return (
            half * torch.tensor(2.0),
            integers / 2,
            half + x,
            (x > 0).sum(),
            half.sum(dtype=x.dtype),
        )

    apply, params = shardplan.from_torch(module := Call(run_program))
    assert [x.dtype.name for x in apply(params)] == "bfloat16 float32 float32 int32 float32".split()
    np.testing.assert_allclose(apply(params)[-1], module()[-1].item(), rtol=1e-6)


def test_pytorchs_own_layers():
    torch.manual_seed(0)
    assert_as_in_torch(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), sample_normal(2, 3, 8)
    )
    assert_as_in_torch(nn.LSTM(4, 4), sample_normal(2, 2, 4))


def make_tied_module():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 16))
    module[3].weight = module[0].weight
    return module


def test_tied_weights_train_on_eight_devices_and_are_written_back():
    module, reference, tokens = make_tied_module(), make_tied_module(), np.arange(64) % 16
    reference(torch.from_numpy(tokens)).square().mean().backward()
    torch.optim.SGD(reference.parameters(), 0.5).step()
    apply, params = shardplan.from_torch(module)
    assert list(params) == ["0.weight", "1.weight", "1.bias", "3.bias"]

    @shardplan.parallelize(cluster=make_slow_cluster(8), donate_argnums=0)
    def run_step(params, tokens):
        grads = jax.grad(lambda p: jnp.square(apply(p, tokens)).mean())(params)
        return jax.tree.map(lambda p, g: p - 0.5 * g, params, grads)

    single_device = shardplan.plan(
        run_step.function.fn, params, tokens, cluster=make_slow_cluster(1)
    )
    assert run_step.plan(params, tokens).compute_seconds < single_device.compute_seconds / 3
    apply.write_back(run_step(params, tokens))
    assert module[3].weight is module[0].weight
    torch.testing.assert_close(module.state_dict(), reference.state_dict())


def test_a_frozen_weight_has_no_gradient():
    module = make_tied_module()
    module[1].requires_grad_(False)
    apply, params = shardplan.from_torch(module)
    grads = jax.grad(lambda p: apply(p, np.arange(4)).sum())(params)
    assert {name: bool(x.any()) for name, x in grads.items()} == apply.trainable


def test_dropout_takes_a_key_and_keeps_the_mode_of_the_conversion():
    module, x = nn.Sequential(nn.Dropout(0.25), nn.Dropout(0.5)), np.ones(4000, "float32")
    apply, params = shardplan.from_torch(module)
    module.eval()
    with pytest.raises(ShardplanError, match=r"0 \(Dropout\).*rng="):
        apply(params, x)
    first, again, other = (apply(params, x, rng=jax.random.key(seed)) for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()
    assert abs((first > 0).mean() - 0.375) < 0.03 and abs(first.mean() - 1) < 0.08
    assert not module.training


def test_updated_buffers_are_returned():
    module, reference, x = nn.BatchNorm1d(6), nn.BatchNorm1d(6), sample_normal(8, 6)
    apply, params = shardplan.from_torch(module)
    actual, buffers = jax.jit(apply)(params, x, buffers=apply.buffers)
    assert_same(actual, reference(torch.from_numpy(x)).detach().numpy())
    assert module.num_batches_tracked == 0
    apply.write_back(params, buffers)
    torch.testing.assert_close(module.state_dict(), reference.state_dict())
    with pytest.warns(UserWarning, match="updates buffers"):
        apply(params, x)


def test_a_meta_module_is_planned_and_its_attention_reaches_cudnn():
    with torch.device("meta"):
        layer = nn.TransformerEncoderLayer(1024, 8, dropout=0, batch_first=True)
        module = nn.TransformerEncoder(layer, 2).bfloat16()
    apply, params = shardplan.from_torch(module)
    x = jax.ShapeDtypeStruct((8, 2048, 1024), "bfloat16")
    plan = shardplan.plan(apply, params, x, cluster="h100:2")
    rows = [(row["source"], row["kernel"]) for row in summarize_attention(plan)]
    assert rows == [("layers.*.self_attn", "cuDNN")]


def test_a_meta_module_runs_only_with_values():
    with torch.device("meta"):
        module = nn.BatchNorm1d(6).eval()
    (apply, shapes), x = shardplan.from_torch(module), sample_normal(8, 6)
    assert shardplan.plan(apply, shapes, x, cluster="h100:2").fits
    real, params = shardplan.from_torch(nn.BatchNorm1d(6))
    with pytest.raises(ShardplanError, match="running_mean is on the meta device"):
        jax.jit(apply)(params, x)
    apply.write_back(params, real.buffers)
    assert_same(apply(params, x), module(torch.from_numpy(x)).detach().numpy())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.special.airy_ai, "aten.special_airy_ai.default has no JAX equivalent"),
        (lambda x: x[x > 0], "aten.nonzero.default makes a shape or a branch depend on values"),
        (lambda x: x if x.sum() > 0 else -x, r"test_from_torch.py:\d+: .* depend on values"),
        (lambda x: x.masked_select(x > 0).numel(), "masked_select makes a shape"),
    ],
)
def test_what_cannot_be_converted_is_named_with_its_module(function, message):
    module = nn.Sequential(nn.Sequential(inner := Call(lambda weight, _: function(weight))))
    before = dict(vars(inner))
    apply, params = shardplan.from_torch(module)
    with pytest.raises(ShardplanError, match=rf"0\.0 \(Call\).*{message}"):
        apply(params, None)
    assert vars(inner) == before and type(inner.weight) is nn.Parameter


def test_bad_params_are_named_and_nothing_is_written():
    apply, params = shardplan.from_torch(module := make_tied_module())
    bad = jax.tree.map(jnp.zeros_like, params) | {"3.bias": np.zeros(3)}
    with pytest.raises(ShardplanError, match=r"'3.bias' has the shape \[3\], not \[16\]"):
        apply.write_back(bad)
    torch.testing.assert_close(module.state_dict(), make_tied_module().state_dict())
    with pytest.raises(ShardplanError, match="params must be a dict"):
        apply(np.arange(4))


def test_a_trace_reports_compiling_and_intercepts_functions_only_in_its_own_thread():
    def run_eagerly():
        x = torch.ones(1, requires_grad=True)
        apply_reversed(x, 3.0).backward()
        return torch.compiler.is_compiling(), x.grad.item()

    def record_states(x):
        with ThreadPoolExecutor(1) as executor:
            states.extend([torch.compiler.is_compiling(), executor.submit(run_eagerly).result()])
        return x

    states = []
    apply, params = shardplan.from_torch(Call(record_states))
    apply(params)
    assert states == [True, (False, -3)] and run_eagerly() == (False, -3)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_pytorch_whose_functions_cannot_be_intercepted_is_refused(monkeypatch):
    from shardplan.frontends.pytorch import autograd_functions

    apply, params = shardplan.from_torch(Call(torch.sin))
    autograd_functions._check_interception.cache_clear()
    monkeypatch.setattr(autograd_functions, "_record_grad_mode", lambda context: None)
    with pytest.raises(ShardplanError, match=r"cannot intercept torch\.autograd\.Function"):
        apply(params)


def test_a_compiled_module_is_traced_as_written_and_sees_parameters():
    def check_parameter(x):
        assert isinstance(module.weight, nn.Parameter)
        return x.sin()

    def fail_compilation(*_):
        pytest.fail("torch.compile ran during the trace")

    module = Call(check_parameter)
    expected = module().detach().numpy()
    module.compile(backend=fail_compilation)
    apply, params = shardplan.from_torch(module)
    assert_same(apply(params), expected)


def test_pytorch_still_works_afterwards():
    apply, params = shardplan.from_torch(module := make_tied_module())
    apply(params, np.arange(4))
    with torch.random.fork_rng():
        torch.utils.checkpoint.checkpoint(
            module, torch.arange(4), use_reentrant=False
        ).sum().backward()
    assert module[0].weight.grad.any() and not torch.compiler.is_compiling()
