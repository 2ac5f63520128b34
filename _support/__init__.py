"""Utilities that are independent of sharding."""
