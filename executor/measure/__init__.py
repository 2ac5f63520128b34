"""Timing, calibration and comparison with one device."""
