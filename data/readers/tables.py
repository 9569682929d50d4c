"""Tables of runs: Hugging Face datasets, in memory or saved, and Parquet files."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from spin_dspy.data.readers.found import Record, Unreadable
from spin_dspy.files import MEGABYTE

if TYPE_CHECKING:
    from datasets import Dataset

MAX_ROWS = 10_000_000
MAX_ROW_GROUP = 2_000 * MEGABYTE  # unpacked; Parquet is read one row group at a time
_BATCH = 1_000


def dataset_rows(dataset: "Dataset") -> Iterator[Record]:
    _check_rows(len(dataset))
    for batch in dataset.with_format(None).iter(_BATCH):
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def saved_dataset_rows(folder: str) -> Iterator[Record]:
    from datasets import Dataset
    from pyarrow import ArrowException

    os.listdir(folder)  # raises where the folder is only one that could not be listed
    try:
        dataset = Dataset.load_from_disk(folder)
    except (ArrowException, ValueError, LookupError, TypeError) as error:
        raise Unreadable(f"not a readable Hugging Face dataset: {error}") from error
    return dataset_rows(dataset)


def parquet_rows(path: str) -> Iterator[Record]:
    from datasets import Dataset
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            _check_rows(file.metadata.num_rows)
            for group in range(file.num_row_groups):
                if file.metadata.row_group(group).total_byte_size > MAX_ROW_GROUP:
                    raise Unreadable(
                        f"a row group unpacks to over the limit of {MAX_ROW_GROUP // MEGABYTE} MB"
                    )
                # Through `Dataset`, which decodes the columns that it stored as JSON text.
                yield from dataset_rows(Dataset(file.read_row_group(group), fingerprint="logs"))
    except Unreadable:
        raise
    except (ArrowException, ValueError) as error:
        raise Unreadable(f"not a readable Parquet file: {error}") from error


def _check_rows(count: int) -> None:
    if count > MAX_ROWS:
        raise Unreadable(f"{count:,} rows; the limit is {MAX_ROWS:,}")
