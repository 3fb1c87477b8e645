"""Reads Parquet. Its extents count rows, so that even one large row group is shared out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from keyed_estimator.core import arrays
from keyed_estimator.core.rows import Rows
from keyed_estimator.formats import layout
from keyed_estimator.formats.layout import Extent, Wanted, Warn, match_names, renamed

_MOST_ROWS = 32768


@dataclass(frozen=True)
class ParquetLayout:
    """A Parquet file. `fields` has the file's name for each wanted column."""

    fields: Mapping[str, str]
    rows: int
    columns: tuple[str, ...]
    types: Mapping[str, pa.DataType]

    def split(self, file: BinaryIO, size: int, pieces: int) -> list[Extent]:
        bounds = sorted({piece * self.rows // pieces for piece in range(pieces + 1)})
        return [Extent(a, b, a + 1, records=b - a) for a, b in pairwise(bounds)] or [Extent()]

    def read(self, file: BinaryIO, extent: Extent, warn: Warn) -> Iterator[Rows]:
        reader = parquet.ParquetFile(
            file, pre_buffer=False, buffer_size=1 << 16, page_checksum_verification=True
        )
        groups = [reader.metadata.row_group(i) for i in range(reader.num_row_groups)]
        bounds = arrays.offsets_of(np.array([group.num_rows for group in groups], np.int64))
        stop = self.rows if extent.stop is None else extent.stop
        for index in np.flatnonzero((bounds[:-1] < stop) & (bounds[1:] > extent.start)).tolist():
            group, position = groups[index], int(bounds[index])
            fitting = 4 * layout.BLOCK_BYTES * group.num_rows // max(group.total_byte_size, 1)
            for batch in reader.iter_batches(
                max(1, min(fitting, _MOST_ROWS)),
                [index],
                list(set(self.fields.values())),
                use_threads=False,
            ):
                piece = batch[max(extent.start - position, 0) : stop - position]
                if piece.num_rows:
                    columns = {name: arrays.plain(piece[f]) for name, f in self.fields.items()}
                    yield Rows(piece.num_rows, columns)
                if (position := position + batch.num_rows) >= stop:
                    break


def sniff_parquet(file: BinaryIO, wanted: Wanted) -> ParquetLayout:
    """Describes a Parquet file from its footer."""
    reader = parquet.ParquetFile(file)
    schema = reader.schema_arrow
    matches = match_names(schema.names, wanted.names)
    return ParquetLayout(
        {name: schema.names[position] for name, position in matches.items()},
        reader.metadata.num_rows,
        renamed(schema.names, matches),
        {name: arrays.plain(pa.nulls(0, schema.types[i])).type for name, i in matches.items()},
    )
