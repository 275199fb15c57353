"""Parquet, with paths or embedded images.

Parquet is read a row group at a time, which would make shuffled access hundreds of times too
dear. So embedded images are copied into the cache, once; see `index/embedded.py`.
"""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from datamodules.errors import DataError, gist
from datamodules.io.limits import check_record_count
from datamodules.io.storage import DataPath
from datamodules.sources.reading import ReadContext
from datamodules.sources.tables.rows import (
    ROWS_WITH_IMAGES,
    Rows,
    rows_at_once,
    rows_of_batches,
)

_BATCH_BYTES = 1 << 24


def read(path: DataPath, context: ReadContext) -> Iterator[Rows]:
    yield from rows_of_batches(_batches(path.on_disk(), context.name), context)
    path.discard_copy()  # all that it held is in the cache's entry


def _batches(path: DataPath, name: str) -> Iterator[pa.RecordBatch]:
    import pyarrow.parquet as pq

    with path.open() as file:
        try:
            table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            check_record_count(name, table.metadata.num_rows)
            for batch in table.iter_batches(_batch_size(table)):
                batch.validate(full=True)
                yield batch
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{name}: damaged Parquet ({gist(error)}). Copy it again.") from error


def _batch_size(table: Any) -> int:
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    widest = max((own.total_byte_size // max(1, own.num_rows) for own in groups), default=0)
    return min(
        rows_at_once(table.schema_arrow), max(ROWS_WITH_IMAGES, _BATCH_BYTES // (widest + 1))
    )
