"""Interned edge tables, with memoized operations."""

import numpy as np

from .jit import LANES, compute_min_plus


def transpose_table(table: int) -> int:
    return table ^ 1


class InternedTables:
    """Assigns table ids by content. Layers repeat, so most operations are cache hits."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._by_content: dict[tuple[tuple[int, ...], bytes], int] = {}
        self._results: dict[tuple[object, ...], int] = {}
        self.has_forbidden: list[bool] = []

    def __getitem__(self, table: int) -> np.ndarray:
        return self._arrays[table]

    def copy(self) -> "InternedTables":
        """Shares the existing tables, but not those added later to either copy."""
        clone = InternedTables()
        vars(clone).update({name: container.copy() for name, container in vars(self).items()})
        return clone

    def intern_array(self, array: np.ndarray) -> int:
        content = np.asarray(array, np.float64).tobytes()
        table = self._by_content.setdefault((array.shape, content), len(self._arrays))
        if table == len(self._arrays):
            stored = np.frombuffer(content).reshape(array.shape)
            self._arrays += (stored, stored.T)
            self.has_forbidden += [bool(stored.max() == np.inf)] * 2
        return table

    def add_tables(self, first: int, second: int) -> int:
        key = ("sum", first, second)
        if key not in self._results:
            self._results[key] = self.intern_array(self[first] + self[second])
        return self._results[key]

    def select_rows(self, table: int, rows: np.ndarray) -> int:
        key = ("rows", table, rows.tobytes())
        if key not in self._results:
            self._results[key] = self.intern_array(self[table][rows])
        return self._results[key]

    def compose_tables(self, first: int, costs: np.ndarray, second: int) -> int:
        """The table `min(first[i, k] + costs[k] + second[k, j] for k)`, indexed by (i, j)."""
        key = ("through", first, costs.tobytes(), second)
        if key not in self._results:
            left, right = np.add(self[first], costs, order="C"), self[second]
            product = np.empty((left.shape[0], right.shape[1]))
            padded = np.concatenate([right.ravel(), np.zeros(LANES)])
            compute_min_plus(left, padded, product, np.zeros(right.shape[1] + LANES))
            self._results[key] = self.intern_array(product)
        return self._results[key]
