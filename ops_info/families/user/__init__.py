"""User-written per-device code: Pallas calls, custom kernels and named-axis collectives."""
