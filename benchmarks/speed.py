"""Times every command and API entry, on a small and a large input.

    python benchmarks/speed.py [commands] [api] [dispatch] [pytorch]

Commands are timed as whole processes, with compiled kernels already cached. Those that compile
for GPUs need the compile extra, and `pytorch` needs the torch extra.
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import shardplan

# Imported lazily, since a child process reports at least its parent's memory.
from shardplan._support.lazy import jax, jnp

LLAMA = "plan llama3-8b --cluster h100:64"
COMMANDS = [
    "--help",
    "op MatMul --shape 64x32 32x16 --strategy [[2,2],[2,1]] --devices 8",
    "op BatchMatMul --shape 64x64x512x512 64x64x512x512 --devices 4096",
    "plan gpt2-tiny --devices 8 --out small.json",
    "plan gpt2 --cluster h100:8",
    "plan resnet50 --cluster a100:16",
    "plan dlrm --cluster h100:16",
    f"{LLAMA} --out large.json",
    "plan llama3-70b --cluster h100:512",
    f"{LLAMA} --memory-limit 11GB",
    "plan mixtral-8x7b --cluster h100:64",
    "plan llama3-405b --cluster h100:16384",
    "plan llama3-8b --cluster h100:16,network=25Gb/s --stages 2",
    "plan llama3-8b --cluster h100:64 --lora 16",
    "plan gpt2-tiny --cluster h100:8 --mode serve",
    "plan llama3-70b --cluster h100:8 --mode serve",
    "plan gpt2-tiny --devices 8 --export small.bin",
    f"{LLAMA} --export large.bin",
    "plan gpt2-tiny --devices 8 --code",
    "plan llama3-8b --cluster h100:16 --layers 4 --batch 32 --seq 2048 --code",
    "plan speed.py:rnn --cluster h100:8",
    "run gpt2-tiny --devices 8",
    "run gpt2-tiny --plan small.json",
    "run gpt2 --devices 8 --seq 128",
    "simulate gpt2-tiny --cluster h100:8",
    "simulate llama3-8b --plan large.json --html page.html --trace trace.json",
    "simulate llama3-70b --batch 512 --seq 8192 --cluster h100:512",
    "simulate gpt2-tiny --cluster h100:8 --recipe tp=2,dp=4",
    "simulate llama3-70b --batch 512 --seq 8192 --cluster h100:512 --recipe tp=8,pp=4,dp=16",
    "compile gpt2-tiny --cluster h100:8",
    "compile llama3-8b --cluster h100:64",
    "calibrate",
]


def rnn() -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The gradient of 720 steps in a Python loop: over 10,000 ops."""

    def compute_loss(weights: list[Any], xs: list[Any]) -> Any:
        h = jnp.zeros_like(xs[0])
        for x in xs:
            h = jnp.tanh(h @ weights[0] + x @ weights[1])
        return h.sum()

    weight, x = (jax.ShapeDtypeStruct((rows, 1024), "float32") for rows in (1024, 256))
    return jax.grad(compute_loss), ([weight] * 2, [x] * 720)


def measure_command(command: str, directory: str) -> tuple[float, int]:
    """Returns the command's wall-clock seconds and peak resident bytes."""
    arguments = command.replace("speed.py", str(Path(__file__).resolve())).split()
    started = time.perf_counter()
    process = subprocess.Popen(
        [Path(sys.executable).with_name("shardplan"), *arguments],
        cwd=directory,
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"shardplan {command} failed")
    return time.perf_counter() - started, usage.ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def benchmark_commands() -> None:
    print("| `shardplan ...` | Seconds | Memory, MB |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        measure_command("plan gpt2-tiny --devices 8 --memory-limit 17MB", directory)
        for command in COMMANDS:
            seconds, resident = measure_command(command, directory)
            print(f"| `{command}` | {seconds:.2f} | {resident / 1e6:,.0f} |", flush=True)


def time_call(call: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = call()
    return time.perf_counter() - started, result


def measure_api(name: str, cluster: str, path: Path) -> dict[str, float]:
    from shardplan.models.load import load_model

    model, seconds = load_model(name), {}
    fn, args, donated = model.function.fn, model.args, model.function.donate_argnums
    seconds["`plan`"], plan = time_call(
        lambda: shardplan.plan(fn, *args, cluster=cluster, donate_argnums=donated)
    )
    steps = {"train": (shardplan.parallelize(fn, donate_argnums=donated), args)}
    steps["evaluate"] = model.training.loss, (args[0], args[-1])
    seconds["`plan_together`, with evaluation"], _ = time_call(
        lambda: shardplan.plan_together(steps, cluster)
    )
    seconds["`to_html`"], _ = time_call(lambda: shardplan.to_html(plan))
    seconds["`simulate`"], _ = time_call(lambda: shardplan.simulate(plan))
    seconds["`export`"], _ = time_call(lambda: shardplan.export(plan))
    seconds["`Plan.save`"], _ = time_call(lambda: plan.save(path))
    seconds["`load_plan`"], loaded = time_call(lambda: shardplan.load_plan(path))
    step = shardplan.parallelize(fn, plan=loaded, donate_argnums=donated)
    seconds["`parallelize(plan=...)`, lowered and compiled"], _ = time_call(
        lambda: step.lower(*args).compile()
    )
    lowered = jax.jit(fn, donate_argnums=donated).lower(*args)
    seconds["For scale: XLA compiling the step for one device"], _ = time_call(lowered.compile)
    return seconds


def measure_array_api(side: int) -> dict[str, float]:
    x, seconds = jnp.ones((side, side)), {}
    like = shardplan.plan(jnp.sin, x, cluster="cpu:8").abstract_args[0]
    calls = {
        "`infer`": lambda: shardplan.infer("MatMul", [x.shape] * 2, [[side // 8, 1], [1, 8]], side),
        "`initialize`": lambda: shardplan.initialize(
            lambda key: jax.random.normal(key, x.shape), jax.random.key(0), like=like
        ),
        "`local_rows` and `global_batch`": lambda: shardplan.global_batch(
            x[shardplan.local_rows(like)], like
        ),
    }
    for name, call in calls.items():
        seconds[name], _ = time_call(lambda call=call: jax.block_until_ready(call()))
    return seconds


def benchmark_api() -> None:
    shardplan.emulate_devices(64)
    shardplan.plan(jnp.dot, *[jnp.ones((512, 512))] * 2, cluster="cpu:8")  # Loads the kernels.
    with tempfile.TemporaryDirectory() as directory:
        small = measure_api("gpt2-tiny", "cpu:8", Path(directory, "small.json"))
        large = measure_api("llama3-8b", "h100:64", Path(directory, "large.json"))
    print_table("`gpt2-tiny`, 8 devices | `llama3-8b`, 64 devices", small, large)
    print_table("64 x 64 | 8,192 x 8,192", measure_array_api(64), measure_array_api(8192))


def print_table(headings: str, small: dict[str, float], large: dict[str, float]) -> None:
    print(f"| Seconds | {headings} |\n|---|--:|--:|")
    for entry in small:
        print(f"| {entry} | {small[entry]:.3f} | {large[entry]:.3f} |")
    print()


def benchmark_dispatch() -> None:
    shardplan.emulate_devices(64)
    print("| Arrays | `parallelize`, us a call | `jax.jit`, us a call |\n|--:|--:|--:|")
    for count in (1, 200):

        def increment_all(xs: list[Any]) -> list[Any]:
            return [x + 1 for x in xs]

        step = shardplan.parallelize(increment_all, cluster="cpu:8")
        xs = step([jnp.zeros((8, 8))] * count)
        shardings = [x.sharding for x in xs]
        plain = jax.jit(increment_all, in_shardings=(shardings,), out_shardings=shardings)
        calls = [lambda f=f, xs=xs: jax.block_until_ready(f(xs)) for f in (step, plain)]
        rounds = [[timeit.timeit(call, number=20) / 20 for call in calls] for _ in range(100)]
        planned_time, jit_time = (sorted(column)[len(column) // 2] * 1e6 for column in zip(*rounds))
        print(f"| {count} | {planned_time:.0f} | {jit_time:.0f} |")


def benchmark_pytorch() -> None:
    import torch
    import transformers

    def measure_llama(**sizes: int) -> dict[str, float]:
        with torch.device("meta"):
            module = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16()
        converting, (apply, shapes) = time_call(lambda: shardplan.from_torch(module))
        gradient = jax.grad(lambda params, x: apply(params, x, labels=x).loss)
        tokens = jax.ShapeDtypeStruct((8, 2048), "int32")
        planning, _ = time_call(lambda: shardplan.plan(gradient, shapes, tokens, cluster="h100:8"))
        return {"`from_torch`": converting, "`plan` of its gradient": planning}

    measure_llama(num_hidden_layers=1)  # Warm-up: triggers the imports and loads the kernels.
    print_table("Llama, 2 layers | Llama 7B", measure_llama(num_hidden_layers=2), measure_llama())


if __name__ == "__main__":
    for part in sys.argv[1:] or ("commands", "api", "dispatch"):
        {
            "commands": benchmark_commands,
            "api": benchmark_api,
            "dispatch": benchmark_dispatch,
            "pytorch": benchmark_pytorch,
        }[part]()
        print()
