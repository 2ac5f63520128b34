"""Elementwise arithmetic, matmuls, reductions and sorting."""
