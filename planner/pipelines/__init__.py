"""Pipelines: building one of a given shape, and the search for the shape."""
