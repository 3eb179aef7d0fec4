"""The parts of the `gpu` benchmark. Each returns rows for some of the lists in its results."""

import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bigbird_jax.attention import Attention, BlockPattern, RelativeBias, attend, reference
from bigbird_jax.attention.api import attention_path
from bigbird_jax.attention.backends.self_check import require_close
from bigbird_jax.attention.bias import NoBias
from bigbird_jax.bench import workload
from bigbird_jax.bench.process import BenchmarkFailed, say
from bigbird_jax.bench.race import Race, check_close
from bigbird_jax.bench.settings import GpuSettings
from bigbird_jax.bench.workload import Inputs
from bigbird_jax.config import Architecture, AttentionConfig, TrainConfig
from bigbird_jax.data.batches import Batch
from bigbird_jax.models.transformer import ModelSpec
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.training.step import initial_state, train_step

Rows = dict[str, list[Any]]
Function = Callable[[Inputs], Attention]
# Each case's options for `attend`. All but the last have a bias; that one is cuDNN's on a GPU.
CASES: dict[str, dict[str, Any]] = {
    "bayes+bias": {"selector": "bayes"},
    "causal+bias": {"selector": "random", "causal": True},
    "full+bias": {},
    "full": {},
}
TRAINING_STEPS, VOCABULARY, TARGET_LENGTH = 5, 512, 32


def agreement(settings: GpuSettings) -> Rows:
    """Outputs and gradients against the float64 equation, with padding and grouped heads."""
    if jax.default_backend() != "gpu" and not settings.rehearse:
        raise UserError("JAX sees no GPU. Install 'jax[cuda12]', or try it out with --rehearse.")
    rows: Rows = {"agreement": [], "failed": []}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for dtype in settings.check_types:
            for case in settings.cases:
                say(f"agreement: {case} in {dtype}")
                try:
                    rows["agreement"].append(_agree(settings, case, dtype))
                except (ArithmeticError, BenchmarkFailed) as error:
                    rows["failed"].append(f"{case} in {dtype}: {error}")
    # They say why a kernel was not used.
    rows["failed"] += [str(x.message) for x in caught if "check" in str(x.message)]
    return rows


def speed(settings: GpuSettings) -> Rows:
    """The kernel beside dense flash attention, at each length."""
    rows: Rows = {"tables": [], "ratios": []}
    for length in settings.lengths:
        inputs = workload.make_inputs(settings, length)
        kernel, _ = _with_picks_given(settings, inputs.without_bias())
        for cotangent in (None, workload.make_cotangent(settings, length)):
            race = _against_flash(settings, kernel, inputs, cotangent)
            rows["tables"].append(race.run(settings.repeats))
            rows["ratios"] += [race.speed_over(name, "flash") for name in ("kernel", "full")]
    return rows


def flex(settings: GpuSettings, length: int) -> Rows:
    """The kernel beside FlexAttention on the same blocks, once their results agree."""
    # Imported late, since it needs PyTorch.
    from bigbird_jax.bench import attention_peers as peers

    inputs = workload.make_inputs(settings, length).without_bias()
    kernel, picks_HxNxM = _with_picks_given(settings, inputs)
    connected_HxNxN = workload.connected_blocks(picks_HxNxM)
    race = Race(f"forward and backward, {length:,} tokens")
    cotangent = workload.make_cotangent(settings, length)
    path = workload.path("bigbird", settings, inputs)
    ours = race.add("kernel", workload.entry(kernel, inputs, cotangent), path=path)
    race.add_peer(
        "flex",
        lambda: peers.entry(
            peers.flex(connected_HxNxN, settings.block_size), inputs.qkv, cotangent
        ),
        lambda got: check_close("flex", peers.in_our_layout(got), ours, settings.precision),
    )
    return {"tables": [race.run(settings.repeats)], "ratios": [race.speed_over("kernel", "flex")]}


def training(settings: GpuSettings) -> Rows:
    """A few steps of the grid's own model, from scratch, on one made-up document."""
    width = settings.heads * settings.head_dim
    shape = Architecture(
        vocab_size=VOCABULARY,
        width=width,
        num_heads=settings.heads,
        head_dim=settings.head_dim,
        mlp_width=4 * width,
        encoder_layers=2,
        decoder_layers=1,
    )
    attention = AttentionConfig(graph="random", block_size=settings.block_size)
    spec = ModelSpec(shape, attention, settings.length, TARGET_LENGTH, precision=settings.precision)
    config = TrainConfig(steps=TRAINING_STEPS, warmup_steps=1, learning_rate=1e-4, remat=True)
    source = np.random.default_rng(0).integers(VOCABULARY, size=(1, settings.length), dtype="int32")
    target = source[:, :TARGET_LENGTH]
    batch = Batch(source, source >= 0, np.roll(target, 1), target, target >= 0)

    say("training: compiling a step")
    state = jax.jit(lambda: initial_state(config, spec.init(), spec.precision))()
    step = jax.jit(functools.partial(train_step, spec, config)).lower(state, batch).compile()
    row: dict[str, Any] = {"path": spec.encoder.path(shape), "losses": [], "seconds": []}
    for _ in range(TRAINING_STEPS):
        start = time.perf_counter()
        state, metrics = jax.block_until_ready(step(state, batch))
        row["seconds"].append(time.perf_counter() - start)
        row["losses"].append(float(metrics["loss"]))
    if not row["losses"][-1] < row["losses"][0]:
        raise BenchmarkFailed(f"The loss did not fall: {row['losses']}.")
    return {"training": [row]}


def _agree(settings: GpuSettings, case: str, dtype: str) -> dict[str, Any]:
    """The largest errors, each as a share of the largest value."""
    options, has_bias = CASES[case], case.endswith("+bias")
    pattern = BlockPattern(settings.block_size) if "selector" in options else None
    bias_type = RelativeBias if has_bias else NoBias
    path = attention_path(dtype, settings.head_dim, pattern, bias=bias_type, **options)
    if path != "cuda" and has_bias:
        raise BenchmarkFailed(f"it takes the {path} path, and not the CUDA kernel.")

    rng, length = np.random.default_rng(0), settings.length
    q, k, v, cotangent = (
        rng.normal(size=(2, length, heads, settings.head_dim)).astype(jnp.dtype(dtype))
        for heads in (2, 1, 1, 2)
    )
    bias = RelativeBias(jnp.array(rng.normal(size=(2, 257)), jnp.float32)) if has_bias else None
    mask_BxL = np.ones((2, length), bool)
    mask_BxL[1, :5] = mask_BxL[1, length * 3 // 4 :] = False

    def ours(q: Array, k: Array, v: Array, bias: Any) -> tuple[Array, Array]:
        return attend(q, k, v, pattern=pattern, mask=mask_BxL, bias=bias, **options)

    def equation(q: Array, k: Array, v: Array, bias: Any, sees: Any) -> tuple[Array, None]:
        w = reference.bias_matrix(bias, length)
        return reference.softmax(q, k.repeat(2, 2), v.repeat(2, 2), w, sees), None

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradients(function: Callable, inputs: Any, cotangent: Array, *more: Any) -> Any:
        output, pull_back, picks = jax.vjp(lambda x: function(*x, *more), inputs, has_aux=True)
        return [output, *jax.tree.leaves(pull_back(cotangent))], picks

    got, picks = jax.device_get(with_gradients(ours, (q, k, v, bias), cotangent))
    sees = reference.connections(mask_BxL, pattern, picks, options.get("causal", False))
    with jax.enable_x64():
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64), ((q, k, v, bias), cotangent))
        wanted, _ = jax.device_get(with_gradients(equation, *wide, sees))
    names = ("output", "d_q", "d_k", "d_v", "d_bias")
    errors = dict(zip(names, map(require_close, got, wanted), strict=False))
    return {"case": case, "precision": dtype, "path": path, "errors": errors}


def _against_flash(
    settings: GpuSettings, kernel: Function, biased: Inputs, cotangent: Array | None
) -> Race:
    """Forward, or with a cotangent backward too. Only the latter has the arms with a bias."""
    work = "forward" if cotangent is None else "forward and backward"
    race, plain = Race(f"{work}, {biased.mask_BxL.size:,} tokens"), biased.without_bias()

    def add(name: str, arm: str, inputs: Inputs, function: Function | None = None) -> Any:
        function = function or workload.forward(arm, settings.block_size)
        path = workload.path(arm, settings, inputs)
        return race.add(name, workload.entry(function, inputs, cotangent), path=path)

    add("kernel", "bigbird", plain, kernel)
    full = add("full", "full", plain)
    race.add_peer(
        "flash",
        lambda: workload.entry(_flash, plain, cotangent),
        lambda got: check_close("flash", got, full, settings.precision),
    )
    if cotangent is not None:
        for arm in ("bigbird", "full"):
            add(f"{arm}+bias", arm, biased)
    return race


def _with_picks_given(settings: GpuSettings, inputs: Inputs) -> tuple[Function, np.ndarray]:
    """bigbird with its blocks picked in advance, and those picks, [H, N, M]."""
    forward = workload.forward("bigbird", settings.block_size)
    picks_HxNxM = jax.jit(lambda x: forward(x).extra[0])(inputs)

    def kernel(x: Inputs) -> Attention:
        return attend(
            *x.qkv,
            mask=x.mask_BxL,
            pattern=BlockPattern(settings.block_size),
            selector=lambda head: picks_HxNxM[head.index],
        )

    return kernel, np.asarray(picks_HxNxM)


def _flash(x: Inputs) -> Attention:
    """In a rehearsal, XLA's attention stands in for cuDNN's."""
    implementation: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
    output = jax.nn.dot_product_attention(*x.qkv, implementation=implementation)
    return Attention(output, jnp.zeros(0))
