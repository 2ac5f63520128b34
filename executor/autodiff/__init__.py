"""Derivatives of a planned function."""
