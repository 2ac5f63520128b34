"""Initialization, data loading and multi-process coordination for a training job."""
