"""Parquet, with paths or embedded images.

Parquet is read a row group at a time, which would make shuffled access hundreds of times too
dear. So embedded images are copied into the cache, once; see `sources/embedded.py`.
"""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from datamodules.errors import DataError, gist
from datamodules.io.storage import DataPath
from datamodules.sources.index import IndexRows
from datamodules.sources.layouts.rows import RowReader
from datamodules.sources.records import ReadContext


def read(path: DataPath, context: ReadContext) -> IndexRows:
    context.info.unit = "row"
    return RowReader(context, "Parquet").read_all(enumerate(_rows(path.on_disk(), context.name)))


def _rows(path: DataPath, name: str) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet as pq

    with path.open() as file:
        try:
            table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for batch in table.iter_batches(batch_size=128):
                yield from batch.to_pylist()
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{name}: damaged Parquet ({gist(error)}). Copy it again.") from error
