import gc
import importlib.util
import os

# Compiled memory figures mean something only under this scheduler, and without this pass.
os.environ["XLA_FLAGS"] = (
    "--xla_cpu_scheduler_type=CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED "
    "--xla_disable_hlo_passes=cpu-all-reduce-combiner "
    "--xla_backend_optimization_level=0"
)

import jax
import pytest
from hypothesis import HealthCheck, settings
from verifiers import enable_verifiers

# SHARDPLAN_EMULATE=vmap runs the op tests on the default device, which may be a GPU.
if not os.environ.get("SHARDPLAN_EMULATE"):
    jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 24)
jax.devices()  # Starts JAX, or the first command that a test runs would set its own count.

enable_verifiers()

# JAX's caches grow to millions of objects, which each full collection would visit.
gc.set_threshold(100_000, 50, 100)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

HAS_GPU_COMPILER = any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="report a skip as a failure")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu_compiler") and not HAS_GPU_COMPILER:
        pytest.skip("needs the compile extra")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_skipped_report((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_skipped_report((yield), collector.config)


def fail_skipped_report(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("--fail-on-skip"):
        path, line_number, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"{path}:{line_number}: {reason} (an error under --fail-on-skip)"
    return report
