"""Pipeline parallelism: partitions a microbatched step into tasks for groups of devices."""
