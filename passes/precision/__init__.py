"""Finds the matmuls by weights, and replaces them, as LoRA and 8-bit weights do."""
