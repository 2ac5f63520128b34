"""Parses the command line. The commands are implemented in `commands/`."""

import argparse
import difflib
import importlib
import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def _parse_count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parse_argument(parser_name: str, text: str) -> Any:
    try:
        return getattr(importlib.import_module("shardplan._support.parsing"), parser_name)(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parse_shape(text: str) -> list[int]:
    return _parse_argument("parse_shape", text)


def _parse_strategy(text: str) -> Any:
    return _parse_argument("parse_strategy", text)


def _parse_attribute(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form name=value")
    return name.strip(), _parse_argument("parse_literal", value)


def _add_op_arguments(parser: argparse.ArgumentParser) -> None:
    list_options: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    parser.add_argument("op", nargs="?", metavar="OP", help="a named op, such as MatMul")
    parser.add_argument(
        "--shape", type=_parse_shape, help="one per input, such as 64x32", **list_options
    )
    parser.add_argument(
        "--strategy",
        type=_parse_strategy,
        help="shard counts per input, such as '[[2,4]]' (default: list the valid strategies)",
    )
    parser.add_argument("--devices", type=_parse_count, metavar="N", help="the device count")
    parser.add_argument(
        "--attr", type=_parse_attribute, metavar="NAME=VALUE", help="such as axis=1", **list_options
    )
    parser.add_argument("--format", help="also show the slices in a device format, such as NC1HWC0")
    parser.add_argument("--list", action="store_true", help="list the named ops")


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a built-in name such as gpt2, a config.json, a graph file, or file.py:factory",
    )
    target_group = parser.add_mutually_exclusive_group()
    target_group.add_argument(
        "--devices", type=_parse_count, metavar="N", help="N devices of this machine's kind"
    )
    target_group.add_argument(
        "--cluster",
        metavar="C",
        help="a preset such as h100:64 or h100:64,network=100Gb/s, or a file",
    )
    parser.add_argument(
        "--memory-limit",
        metavar="SIZE",
        help="per device, such as 16GiB (default: the limit of JAX's allocator)",
    )
    parser.add_argument("--plan", metavar="FILE", help="use this saved plan, with no search")
    parser.add_argument(
        "--roles",
        type=lambda text: tuple(word.strip() for word in text.split(",")),
        metavar="R,...",
        help="each argument's role in recipes, such as weights,optimizer,batch (default: infer)",
    )
    for name, description in (
        ("batch", "batch size"),
        ("seq", "sequence length"),
        ("layers", "depth"),
    ):
        parser.add_argument(
            f"--{name}",
            type=_parse_count,
            metavar="N",
            help=f"a built-in or config model's {description}",
        )
    parser.add_argument(
        "--mode",
        choices=("train", "prefill", "decode", "serve"),
        help="the step to plan (default: train); serve plans prefill and decode together",
    )
    parser.add_argument(
        "--prompt",
        type=_parse_count,
        metavar="N",
        help="the prompt length for --mode serve (default: half of --seq)",
    )
    parser.add_argument(
        "--lora",
        type=_parse_count,
        metavar="RANK",
        help="freeze the model, and train low-rank adapters",
    )
    parser.add_argument(
        "--weights",
        choices=("fp8", "int8"),
        help="store weight matrices in 8 bits, for inference or with --lora",
    )
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="the compute dtype"
    )
    parser.add_argument(
        "--recompute",
        choices=("auto", "as-written", "none", "attention", "selective", "full"),
        help="what training recomputes to save memory (default: auto)",
    )
    for name, description in (
        ("microbatches", "microbatches per step"),
        ("stages", "pipeline stages"),
    ):
        parser.add_argument(
            f"--{name}",
            type=_parse_count,
            metavar="N",
            help=f"use N {description} (default: search)",
        )
    parser.add_argument(
        "--scan",
        action=argparse.BooleanOptionalAction,
        help="stack the layers under lax.scan (default: a Python loop)",
    )


def _add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    parser.add_argument("--all", action="store_true", help="list every argument and collective")
    parser.add_argument("--out", metavar="FILE", help="save the plan as JSON, for --plan")
    export_group = parser.add_mutually_exclusive_group()
    export_group.add_argument(
        "--code",
        action="store_true",
        help="print partition rules for plain jax.jit, and their cost",
    )
    export_group.add_argument(
        "--export", metavar="FILE", help="write the exact program, and print code that runs it"
    )
    parser.add_argument(
        "--platform",
        choices=("cpu", "cuda", "rocm", "tpu"),
        help="the target platform of --export (default: the cluster's)",
    )
    _add_html_argument(parser)


def _add_html_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="FILE", help="also write a self-contained HTML report")


def _parse_counts(text: str) -> list[int]:
    return sorted(set(map(_parse_count, text.split(","))))


def _add_simulate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    _add_html_argument(parser)
    parser.add_argument("--trace", metavar="FILE", help="write a timeline that Perfetto opens")
    parser.add_argument(
        "--sweep",
        type=_parse_counts,
        metavar="N,N,...",
        help="plan for each device count, and report on the smallest that fits",
    )
    parser.add_argument(
        "--recipe",
        metavar="KEY=N,...",
        help="simulate one layout with no search; keys: tp, cp, pp, dp, chunks, microbatch",
    )


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    parser.add_argument(
        "--steps", type=_parse_count, default=1, metavar="N", help="run N steps, carrying the state"
    )
    parser.add_argument(
        "--grad", action="store_true", help="also differentiate the sum of the first float output"
    )
    parser.add_argument("--inputs", metavar="FILE", help="read arguments from this .npz file")
    parser.add_argument("--outputs", metavar="FILE", help="save the results in this .npz file")
    parser.add_argument(
        "--emulate",
        choices=("cpu", "vmap"),
        help="emulate as CPU devices, or by vmap on one device (default: if devices are too few)",
    )
    parser.add_argument(
        "--time", action="store_true", help="also measure a step, and compare with the prediction"
    )


def _add_compile_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    parser.add_argument("--gpu", metavar="NAME", help="a cluster file's GPU, such as h100")
    parser.add_argument(
        "--out", metavar="FILE", help="save the plan as JSON if it fits, for --plan"
    )
    parser.add_argument("--hlo", metavar="FILE", help="write the compiled program as text")


def _parse_seconds(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+s?", text) or not float(text.rstrip("s")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return float(text.rstrip("s"))


def _add_solve_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="an IOPDDL problem, as JSON or gzipped JSON")
    parser.add_argument(
        "--time-limit",
        type=_parse_seconds,
        default=60,
        metavar="S",
        help="in seconds, including loading (default: 60)",
    )
    parser.add_argument("--out", metavar="FILE", help="write the choices as a JSON list")


def _add_calibrate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="FILE", help="write a cluster file, as YAML or .json")
    parser.add_argument(
        "--devices",
        type=_parse_count,
        metavar="N",
        help="the device count to use or emulate (default: all)",
    )


_COMMANDS = {
    "op": ("show how one op's tensors are sharded across devices", _add_op_arguments),
    "plan": ("search for a fast sharding that fits, and explain it", _add_plan_arguments),
    "run": (
        "run a plan on real or emulated devices, and compare with one device",
        _add_run_arguments,
    ),
    "simulate": (
        "predict a step's time and memory, and compare with standard recipes",
        _add_simulate_arguments,
    ),
    "compile": (
        "compile a plan with XLA without the target GPUs, and check its memory",
        _add_compile_arguments,
    ),
    "solve": ("solve a search problem given in the IOPDDL format", _add_solve_arguments),
    "calibrate": ("benchmark this machine, and write a cluster file", _add_calibrate_arguments),
}


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # Run as a program, so it may install signal handlers.
        importlib.import_module("shardplan._support.interrupts").exit_on_interrupt()
    parser = argparse.ArgumentParser(
        prog="shardplan",
        description="Searches for a fast sharding of a JAX function that fits in memory.",
        epilog="Exit status: 0 success; 1 no plan fits, or results differ; 2 invalid input.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, add_arguments) in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        add_arguments(command)
        command.add_argument("--json", action="store_true", help="print only JSON")
        command.add_argument(
            "-v",
            "--verbose",
            action="count",
            default=0,
            help="log the planner's decisions to stderr; twice, also the graph after each pass",
        )
    options, unknown = parser.parse_known_args(argv)
    if unknown:
        command = commands.choices[options.command]
        known_options = re.findall(r"--[\w-]+", command.format_usage())
        suggestions = difflib.get_close_matches(unknown[0], known_options, n=1, cutoff=0.7)
        command.error(
            f"unknown argument {unknown[0]}" + "".join(f"; did you mean {x}?" for x in suggestions)
        )
    return importlib.import_module("shardplan.commands.dispatch").dispatch_command(options)


def _import_checkout() -> None:
    """Imports this file's directory as the `shardplan` package, whatever its name."""
    spec = importlib.util.spec_from_file_location(
        "shardplan", Path(__file__).resolve().with_name("__init__.py")
    )
    assert spec and spec.loader
    del sys.path[0]  # Otherwise `graph`, `models` and others would shadow the user's modules.
    sys.modules["shardplan"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["shardplan"])


if __name__ == "__main__":
    _import_checkout()
    sys.exit(main())
