"""Parquet, Arrow and `datasets`. Rows are read from a memory map, and their media comes undecoded."""

import re
from bisect import bisect_right
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from filelock import FileLock

from lightrft.data.sources.table import Lazy, Table
from lightrft.errors import UserError
from lightrft.utils.cache import cache_folder, digest, stamp
from lightrft.utils.files import replacing

_BATCH_BYTES = 2**24


def open_arrow(path: Path) -> Table:
    try:
        table = _unpacked(path) if path.suffix.lower() == ".parquet" else _mapped(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read as {path.suffix[1:]}: {error}") from None
    if "arrow.json" in str(table.schema):  # how `datasets` stores values of mixed types, such as messages
        import datasets

        return from_datasets(str(path), datasets.Dataset(table, fingerprint="unused"))
    batches = table.to_batches()
    starts = [0, *accumulate(map(len, batches))]

    def row(index: int) -> Any:
        at = bisect_right(starts, index) - 1
        return batches[at].slice(index - starts[at], 1).to_pylist()[0]

    return _table(str(path), Lazy(range(len(table)), row), table.schema)


def _table(name: str, rows: Any, schema: Any) -> Table:
    if "int16" in str(form := pyarrow.struct(schema)):
        rows = Lazy(rows, lambda row: _with_int16(row, form))
    return Table(name, rows, set(schema.names))


def _with_int16(value: Any, form: Any, key: str = "") -> Any:
    """A list of Python's integers no longer says what scale an audio `array` has."""
    if isinstance(value, dict) and pyarrow.types.is_struct(form):
        return {name: _with_int16(own, form.field(name).type, name) for name, own in value.items()}
    if isinstance(value, list) and hasattr(form, "value_type") and "int16" in str(form):
        if key == "array" and re.search(r"\bint16", str(form)):
            with suppress(ValueError, TypeError):  # ragged, or with nulls
                return np.array(value, np.int16)
        return [_with_int16(own, form.value_type) for own in value]
    return value


def _mapped(path: Path) -> Any:
    file = pyarrow.memory_map(str(path))
    is_stream = file.read_at(6, 0) != b"ARROW1"
    file.seek(0)
    return (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(file).read_all()


def _unpacked(path: Path) -> Any:
    """Parquet decodes whole row groups, and training takes rows at random. So it is unpacked once, into the cache."""
    parquet = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    name = f"{digest(str(path.resolve())):016x}"
    copy = cache_folder() / f"{name}-{digest(stamp(path)):016x}.arrow"
    size = max(1, min(4096, _BATCH_BYTES * parquet.metadata.num_rows // path.stat().st_size))
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.with_name(f"{name}.lock")):  # one rank unpacks it for all
            with suppress(pyarrow.ArrowException, OSError):
                if len(table := _mapped(copy)) == parquet.metadata.num_rows:
                    return table
            for older in copy.parent.glob(f"{name}-*"):
                older.unlink()
            # Only as a stream may each row group have its own dictionary of categories.
            with replacing(copy) as file, pyarrow.ipc.new_stream(file, parquet.schema_arrow) as writer:
                for batch in parquet.iter_batches(size):
                    writer.write_batch(batch)
            return _mapped(copy)
    except OSError as error:
        if error.errno is None:  # pyarrow's, about the parquet file
            raise
        raise UserError(f"Cannot unpack {path} in {copy.parent}: {error.strerror}. Set LIGHTRFT_CACHE.") from None


def from_datasets(name: str, dataset: Any) -> Table:
    """Its own decoders would need torchcodec, and would decode a file whole before any limit is checked."""
    plain = dataset.with_format(None)  # a copy that shares the data
    features = list(plain.info.features.values())
    while features:
        feature = features.pop()
        if type(feature).__name__ in ("Audio", "Image", "Video"):
            feature.decode = False
        elif isinstance(feature, dict | list):
            features += feature.values() if isinstance(feature, dict) else feature
        elif hasattr(feature, "feature"):
            features.append(feature.feature)
    return _table(name, plain, plain.data.schema)
