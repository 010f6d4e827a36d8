"""Writes a share or a multiple of a split's rows.

    python -m suite.resize SPLIT_FILE FACTOR OUT

Each further round of the rows is rotated by one more pixel or token, so that it is no duplicate.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from suite.cases import read_columns


def rotated(cell: np.ndarray | list[int] | int, steps: int) -> np.ndarray | list[int] | int:
    if isinstance(cell, list):  # the first and last tokens are special
        return [cell[0], *np.roll(cell[1:-1], steps).tolist(), cell[-1]]
    return np.roll(cell, steps, axis=-1) if np.ndim(cell) else cell


def resize(source: Path, factor: float, out: Path) -> None:
    columns = {
        name: [rotated(rows[index % len(rows)], index // len(rows)) for index in range(round(len(rows) * factor))]
        for name, rows in read_columns(source).items()
    }
    if out.suffix == ".npz":
        np.savez(out, **columns)
    else:
        pq.write_table(pa.table(columns), out)


if __name__ == "__main__":
    resize(Path(sys.argv[1]), float(sys.argv[2]), Path(sys.argv[3]))
