"""Every private JAX name, and every difference between the supported JAX versions.

`cudnn`, `pallas` and `pallas_bodies` import JAX at first use, so the folders up to `ops_info`
may import them at module level. The other modules import JAX when they load.
"""
