"""Standard hand-written parallelization recipes, as baseline plans."""
