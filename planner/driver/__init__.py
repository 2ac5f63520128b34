"""Selects the decisions of the passes, and fits the plan into memory."""
