"""`shardplan op`."""

from argparse import Namespace
from itertools import islice

from ..errors import ShardplanError
from ..ops_info import infer, iter_valid_strategies
from ..ops_info.registry import get_op_summaries
from ..report.op_report import render_op, render_strategies, summarize_op
from ..report.terminal import render_key_values
from .result import CommandResult, Progress

_MAX_LISTED = 200


def execute_command(options: Namespace, progress: Progress) -> CommandResult:
    if options.list:
        return CommandResult(get_op_summaries(), render_key_values(get_op_summaries().items()))
    if options.op is None or options.devices is None:
        raise ShardplanError(
            "name an op and a device count, as in `shardplan op MatMul --shape 64x32 32x16 "
            "--devices 8`; `shardplan op --list` lists the ops"
        )
    attrs = dict(options.attr)
    if options.strategy is not None:
        info = infer(options.op, options.shape, options.strategy, options.devices, attrs)
        return CommandResult(summarize_op(info, options.format), render_op(info, options.format))
    strategies = list(
        islice(
            iter_valid_strategies(options.op, options.shape, options.devices, attrs),
            _MAX_LISTED + 1,
        )
    )
    strategies, is_truncated = strategies[:_MAX_LISTED], len(strategies) > _MAX_LISTED
    rows = [
        {"strategy": strategy, **summarize_op(info, options.format)}
        for strategy, info in strategies
        if options.json
    ]
    return CommandResult(
        {"strategies": rows, "truncated": is_truncated}, render_strategies(strategies, is_truncated)
    )
