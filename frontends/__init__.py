"""Converts jaxprs, named ops and graph files to a graph."""
