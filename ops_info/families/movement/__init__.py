"""Data movement ops: reshaping, slicing, padding and concatenation."""
