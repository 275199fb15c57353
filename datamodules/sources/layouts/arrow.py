"""Arrow files, as `save_to_disk` writes them. Embedded images are copied as Parquet's are."""

from collections.abc import Iterator

import pyarrow as pa

from datamodules.errors import DataError, gist
from datamodules.io.storage import DataPath
from datamodules.sources.index import IndexRows
from datamodules.sources.layouts.rows import RowReader
from datamodules.sources.layouts.whole_columns import ROWS_AT_ONCE, read_batches
from datamodules.sources.records import ReadContext

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def read(path: DataPath, context: ReadContext) -> IndexRows:
    context.info.unit = "row"
    return read_batches(_batches(path), RowReader(context, "Arrow"))


def _batches(path: DataPath) -> Iterator[pa.RecordBatch]:
    content = path.map()
    try:
        if content[:6].to_pybytes() == b"ARROW1":
            table = pa.ipc.open_file(content).read_all()
        elif content[max(0, len(content) - 8) :].to_pybytes() == _END_OF_STREAM:
            table = pa.ipc.open_stream(content).read_all()
        else:  # a cut between two batches would pass for the end
            raise pa.ArrowInvalid("it has no end marker")
        for batch in table.to_batches(ROWS_AT_ONCE):
            batch.validate(full=True)
            yield batch
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path}: damaged Arrow file ({gist(error)}). Copy it again.") from error
