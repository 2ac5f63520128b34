"""Gather, scatter and other index-based ops."""
