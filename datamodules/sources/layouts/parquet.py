"""Parquet, with paths or embedded images.

Parquet is read a row group at a time, which would make shuffled access hundreds of times too
dear. So `Reading.embed` copies embedded images into the cache, once.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from datamodules.errors import DataError, gist
from datamodules.sources.index import Records
from datamodules.sources.layouts.rows import RowReader
from datamodules.sources.records import Reading


def read(path: Path, reading: Reading) -> Records:
    reading.facts.unit = "row"
    return RowReader(reading, "Parquet").read_all(enumerate(_rows(path)))


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_size=128):
                yield from batch.to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path}: damaged Parquet ({gist(error)}). Copy it again.") from error
