"""Merges names that differ only in a layer index."""

import re
from itertools import groupby

LAYER_INDEX = re.compile(r"(?<=[\[_.])\d+")
_MAX_RUNS = 8  # An interleaved stage has a run of layers for each of its chunks.


def merge_names(names: list[str]) -> str:
    """Returns a name such as `layers[0..11]`."""
    columns = iter(zip(*(LAYER_INDEX.findall(name) for name in names)))

    def format_ranges(_: re.Match[str]) -> str:
        indices = sorted(set(next(columns)), key=int)
        by_run = groupby(enumerate(indices), lambda entry: int(entry[1]) - entry[0])
        runs = [[index for _, index in run] for _, run in by_run]
        if len(runs) > _MAX_RUNS:
            return f"{len(indices)} of {indices[0]}..{indices[-1]}"
        return ",".join(f"{run[0]}..{run[-1]}" if len(run) > 2 else ",".join(run) for run in runs)

    return LAYER_INDEX.sub(format_ranges, names[0])
