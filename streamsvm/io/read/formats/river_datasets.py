"""The reader for River's data sets, which are named `river:NAME`."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from streamsvm.io.options import ReadOptions
from streamsvm.io.read.adapters import select_record_adapter
from streamsvm.io.read.diagnostics import MAX_HEAD_ROWS, ReadDiagnostics, quote_value
from streamsvm.io.read.lines import parse_lines
from streamsvm.io.read.records import infer_record_schema
from streamsvm.io.read.schema import Record, RecordStream, load_learned_schema

_TARGET_COLUMN = "target"


def load_river_dataset(name: str) -> Any:
    """Return River's data set `name`, ignoring case, and download it if necessary."""
    from river import datasets  # Slow to import, and not needed for files.

    classes = {key: value for key, value in vars(datasets).items() if isinstance(value, type)}
    dataset_class = next((value for key, value in classes.items() if key.casefold() == name.casefold()), None)
    if dataset_class is None:
        bundled = [
            key for key, value in classes.items() if not issubclass(value, datasets.base.RemoteDataset)
        ]
        raise ValueError(
            f"River has no data set {quote_value(name)}; those it bundles are {', '.join(bundled)}"
        )
    dataset = dataset_class()
    if dataset.task in (datasets.base.MO_BINARY_CLF, datasets.base.MO_REG):
        raise ValueError(f"River's {dataset_class.__name__} has several targets, and a model takes one")
    if isinstance(dataset, datasets.base.RemoteDataset):
        # By default, River would report the download on standard output.
        dataset.download(verbose=False)
    return dataset


def read_river_dataset(dataset: Any, options: ReadOptions, diagnostics: ReadDiagnostics) -> RecordStream:
    """Return the schema and the records of a River data set. Its target column is named "target"."""
    convert_value = select_record_adapter(load_learned_schema(options)).convert_dataset_value
    head = islice(_iter_records(dataset, convert_value), MAX_HEAD_ROWS)
    schema, convert = infer_record_schema(head, options, diagnostics, _TARGET_COLUMN)
    return RecordStream(
        schema, parse_lines(_iter_records(dataset, convert_value), convert, diagnostics), dataset.n_samples
    )


def _iter_records(dataset: Any, convert_value: Callable[[Any], Any]) -> Iterator[Record]:
    """Yield each `(x, y)` pair of `dataset` as one record."""
    for x, y, *_ in dataset:
        record = {name: value if type(value) is float else convert_value(value) for name, value in x.items()}
        record[_TARGET_COLUMN] = y
        yield record
