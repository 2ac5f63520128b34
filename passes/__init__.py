"""Rewrites of a graph that leave its results as they are."""
