"""Plans a graph for a cluster. Imports nothing, so that the solver loads without JAX."""
