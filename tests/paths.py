"""Paths in the checkout. `shardplan` itself may be imported from an installed wheel."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
PLAN_SAMPLES = ROOT / "tests" / "plan_samples"
