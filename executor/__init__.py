"""Runs plans on real or emulated devices."""

from .devices import emulate_devices
from .jobs.batches import global_batch, local_rows
from .jobs.initialization import initialize
from .parallelized import Parallelized, parallelize
