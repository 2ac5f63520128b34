"""The error range of predicted step times."""

# The minimum and maximum of measured time / predicted time over the published training steps
# in `benchmarks/accuracy.py`. `docs/simulation.md` has the method.
ERROR_RANGE = (0.84, 1.19)
