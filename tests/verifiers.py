"""Runs the verifiers on every graph and schedule as it is constructed, whichever pass builds it."""

import functools

from shardplan.graph import Graph
from shardplan.graph.verifier import verify_graph
from shardplan.planner.pipelines.plan import PipelinePlan
from shardplan.planner.scheduled_plan import ScheduledPlan
from shardplan.schedule.lowering import Lowering
from shardplan.schedule.verifier import verify_partial_sums, verify_program


def verify_instances(cls, verify):
    initialize = cls.__init__

    @functools.wraps(initialize)
    def initialize_and_verify(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        verify(self)

    cls.__init__ = initialize_and_verify


def enable_verifiers():
    verify_instances(Graph, verify_graph)
    verify_instances(Lowering, lambda x: verify_partial_sums(x.liveness.sums, x.sharding))
    for cls in ScheduledPlan, PipelinePlan:
        verify_instances(cls, lambda plan: verify_program(plan.schedule.program))
