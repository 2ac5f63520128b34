"""`shardplan plan`."""

from argparse import Namespace

from .._support.files import check_writable
from ..report.plan_report import render_plan
from ..report.plan_summary import summarize_plan
from .export import export_program, generate_rules, select_compile_devices
from .planning import load_selected_model, plan_model, require_single_stage, select_cluster
from .result import CommandResult, Progress
from .simulate import simulate_model, write_page


def execute_command(options: Namespace, progress: Progress) -> CommandResult:
    for path in filter(None, (options.out, options.html, options.export)):
        check_writable(path)
    if options.code or options.export:
        options = require_single_stage(options, "--code and --export give one jitted program")
    is_local = not (options.cluster or options.plan)
    cluster = select_cluster(options, will_run=options.code and is_local)
    targets = select_compile_devices(cluster, is_local) if options.code else []
    model = load_selected_model(options)
    plan = plan_model(model, cluster, options, progress)
    if options.out:
        plan.save(options.out)
    if options.html:
        write_page(options.html, plan, *simulate_model(model, plan, progress))
    summary = {**model.get_metadata(), **summarize_plan(plan)}
    if options.code:
        summary |= generate_rules(plan, model.roles, targets, progress)
    elif options.export:
        summary |= export_program(plan, options)
    if "code" in summary:
        return CommandResult(summary, summary["code"].rstrip())
    return CommandResult(summary, render_plan(summary, options.all))
