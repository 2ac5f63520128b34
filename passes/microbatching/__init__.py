"""Microbatching: shards a step, or a part of it, along a sequential axis that becomes a loop."""
