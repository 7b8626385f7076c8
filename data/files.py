"""From a file to its rows: JSON Lines, a JSON array, CSV, TSV or parquet, on disk or on the Hugging Face hub.

Each row comes with its place ("train.jsonl, line 3"), so that every later error can name it.
"""

import csv
import io
import json
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .example import DataError, Json

MAX_ROW_BYTES = 1_000_000
MAX_DEPTH = 32
HUB = "hf://datasets/"
NOT_SPACE = re.compile(r"\S")


class LeftOut(Exception):
    """A row that is sound but of no use. The reader counts it under this reason and goes on."""


@contextmanager
def blame(place: str) -> Iterator[None]:
    """Report whatever goes wrong while a row is interpreted as a fault of that row."""
    try:
        yield
    except KeyError as error:
        raise DataError(f"{place}: the field {error} is missing") from error
    except RecursionError as error:
        raise DataError(f"{place}: nested more than {MAX_DEPTH} levels deep") from error
    except (TypeError, AttributeError, IndexError) as error:
        raise DataError(f"{place}: a field has the wrong shape ({error})") from error
    except json.JSONDecodeError as error:
        raise DataError(f"{place}: broken JSON ({error})") from error
    except (ValueError, csv.Error) as error:
        raise DataError(f"{place}: {error}") from error


def read_rows(path: str) -> list[tuple[str, Json]]:
    """The file's (place, row) pairs. A null counts as an absent field."""
    file = locate(path)
    suffix = Path(path).suffix.lower()
    if suffix == ".parquet":
        found = parquet_rows(path, file)
    elif suffix in (".csv", ".tsv"):
        found = csv_rows(path, read_text(path, file), "," if suffix == ".csv" else "\t")
    else:
        found = json_rows(path, read_text(path, file))
    if not found:
        raise DataError(f"{path}: the file has no rows")
    for place, row in found:
        with blame(place):
            if not isinstance(row, dict):
                raise ValueError(f"a row must be a JSON object, not {row!r:.40}")
            check_limits(row)
    return [(place, {key: value for key, value in row.items() if value is not None}) for place, row in found]


def rows_beside(path: str, relative: str) -> list[tuple[str, Json]]:
    """The rows of a file that a benchmark keeps near its questions, or [] if it is not there."""
    other = posixpath.join(posixpath.dirname(path.removeprefix(HUB)), relative)
    try:
        return read_rows(HUB + posixpath.normpath(other) if path.startswith(HUB) else other)
    except FileNotFoundError:
        return []


def locate(path: str) -> Path:
    if not path.startswith("hf://"):
        return Path(path)
    from huggingface_hub import errors, hf_hub_download

    parts = re.fullmatch(HUB + r"([^/]+/[^/@]+)(?:@([^/]+))?/(.+)", path)
    if not parts:
        raise DataError(f"{path}: name a file on the hub as {HUB}OWNER/NAME/FILE")
    repository, revision, name = parts.groups()
    try:
        return Path(hf_hub_download(repository, name, repo_type="dataset", revision=revision))
    except errors.RemoteEntryNotFoundError as error:
        raise FileNotFoundError(f"{path}: no such file on the hub") from error
    except (OSError, ValueError) as error:
        raise DataError(f"{path}: the download failed ({' '.join(str(error).split())})") from error


def read_text(path: str, file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path}: not UTF-8 text (at byte {error.start}); save it as UTF-8") from error


def json_rows(path: str, text: str) -> list[tuple[str, Any]]:
    """Read JSON values one after another. A file of a single value may be a container of rows."""
    decoder = json.JSONDecoder()
    rows, line, start, end = [], 1, 0, 0
    while first := NOT_SPACE.search(text, end):
        line += text.count("\n", start, first.start())
        start, place = first.start(), f"{path}, line {line}"
        with blame(place):
            value, end = decoder.raw_decode(text, start)
        rows.append((place, value))
    if len(rows) == 1:
        with blame(path):
            contents = unpack(rows[0][1])
        if contents is not None:
            return numbered(path, contents)
    return rows


def unpack(value: Any) -> list[Any] | None:
    """The rows inside an array, MTRAG's tasks with their documents, or HotpotQA's {title: sentences} corpus."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if "tasks" in value and "documents" in value:
        documents = {document["document_id"]: document for document in value["documents"]}
        return [
            task | {"contexts": [documents[context["document_id"]] for context in task.get("contexts", [])]}
            for task in value["tasks"]
        ]
    if all(isinstance(entry, list) and all(isinstance(item, str) for item in entry) for entry in value.values()):
        return [{"title": title, "text": "".join(sentences)} for title, sentences in value.items()]
    return None


def csv_rows(path: str, text: str, delimiter: str) -> list[tuple[str, Any]]:
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    header: list[str] = []
    rows: list[tuple[str, Any]] = []
    while True:
        place = f"{path}, line {lines.line_num + 1}"
        with blame(place):
            cells = next(lines, None)
            if cells is None:
                return rows
            cells = [cell.strip() for cell in cells]
            if not any(cells):
                continue
            if not header:
                header = [cell.lower() if cell.lower() in ("id", "question", "answer") else cell for cell in cells]
                if any(name and header.count(name) > 1 for name in header):
                    raise ValueError("the header names a column twice")
            elif len(cells) != len(header):
                raise ValueError(
                    f"{len(cells)} cells, but the header {header!r:.80} has {len(header)}; "
                    f"separate cells with {delimiter!r}, and quote any cell that holds one"
                )
            else:
                rows.append((place, {name: cell for name, cell in zip(header, cells, strict=True) if name}))


def parquet_rows(path: str, file: Path) -> list[tuple[str, Any]]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise ImportError(f"{path}: reading parquet needs pyarrow: pip install pyarrow") from error
    with file.open("rb") as stream, blame(path):
        return numbered(path, pyarrow.parquet.ParquetFile(stream).read().to_pylist())


def numbered(path: str, rows: list[Any]) -> list[tuple[str, Any]]:
    return [(f"{path}, row {number}", row) for number, row in enumerate(rows, 1)]


def check_limits(value: Any) -> None:
    """Refuse a value that is too large or too deep, or whose text cannot be encoded (half a surrogate pair)."""
    size = len(json.dumps(value, ensure_ascii=False, default=str).encode())
    if size > MAX_ROW_BYTES:
        raise ValueError(f"the row has {size:,} bytes; the limit is {MAX_ROW_BYTES:,}")
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
