"""Arrow files, as `save_to_disk` writes them. Embedded images are copied as Parquet's are."""

from collections.abc import Iterator

import pyarrow as pa

from datamodules.errors import DataError, gist
from datamodules.io.storage import DataPath
from datamodules.sources.reading import ReadContext
from datamodules.sources.tables.rows import Rows, rows_at_once, rows_of_batches

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def read(path: DataPath, context: ReadContext) -> Iterator[Rows]:
    yield from rows_of_batches(_batches(path), context)
    path.discard_copy()  # all that it held is in the cache's entry


def _batches(path: DataPath) -> Iterator[pa.RecordBatch]:
    content = path.map()
    try:
        if content[:6].to_pybytes() == b"ARROW1":
            table = pa.ipc.open_file(content).read_all()
        elif content[max(0, len(content) - 8) :].to_pybytes() == _END_OF_STREAM:
            table = pa.ipc.open_stream(content).read_all()
        else:  # a cut between two batches would pass for the end
            raise pa.ArrowInvalid("it has no end marker")
        for batch in table.to_batches(rows_at_once(table.schema)):
            batch.validate(full=True)
            yield batch
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path}: damaged Arrow file ({gist(error)}). Copy it again.") from error
