"""The particle-mesh Ewald example."""

import runpy

from harness import compute_work_fraction
from paths import ROOT


def test_ewald_is_split_and_matches_one_device_and_the_direct_sum():
    example = runpy.run_path(str(ROOT / "examples/ewald.py"))
    plan = example["main"](count=256, points=32)  # It exits if either comparison fails.
    transforms = [
        kernel for kernel, _ in plan.schedule.iter_kernels() if kernel.node.op.name == "fft"
    ]
    assert transforms and all(kernel.inputs[0].layout.split_axes for kernel in transforms)
    assert compute_work_fraction(plan) < 0.25
    assert not plan.fallbacks
