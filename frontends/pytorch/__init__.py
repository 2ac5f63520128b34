"""Converts a PyTorch module to a JAX function. Imported lazily, since PyTorch is optional."""
