"""Items from a CSV, TSV or JSON Lines table."""

import csv
import io
import json
import logging
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from scoresteer.datamodules.samples.labels import label_of, text_of
from scoresteer.datamodules.sources.items import SPLITS, File, Item
from scoresteer.errors import UserError, suggest
from scoresteer.terminal import printable

TABLES = (".csv", ".tsv", ".jsonl", ".ndjson")
COLUMNS = {  # The first name that a table has, wins.
    "image": ("file_name", "filename", "image", "image_path", "file", "filepath", "file_path", "path"),
    "label": ("label", "class", "class_name", "category"),
    "caption": ("caption", "text", "prompt"),
    "vector": ("vector", "embedding"),
    "control": ("control", "control_image", "conditioning_image", "conditioning_image_file_name"),
    "prompt_image": ("prompt_image", "prompt_image_file_name"),
    "split": ("split",),
}
Rows = Iterator[tuple[int, dict[str, Any]]]
log = logging.getLogger(__name__)


def _plain(header: str) -> str:
    return re.sub(r"[\s_-]+", "_", header.strip().casefold())


def table_items(
    table: File, find: Callable[[str], File], columns: dict[str, str], split: str = "train"
) -> list[Item]:
    """`find` gives the file that a cell names. `columns` maps a part of a sample to a header of the table."""
    for role in columns.keys() - COLUMNS.keys():
        raise UserError(f"Unknown part {role!r} in --column. {suggest(role, COLUMNS)}")
    names = COLUMNS | {role: (_plain(header),) for role, header in columns.items()}
    text = text_of(table.read(), table.name)
    is_json = table.name.lower().endswith(TABLES[2:]) or text.lstrip().startswith("{")
    rows = list(_json_rows(text, table.name) if is_json else _csv_rows(text, table.name, names["image"]))
    headers = {header for _, row in rows for header in row}
    chosen = {
        role: next((name for name in options if name in headers), None) for role, options in names.items()
    }
    for role in ("image", *columns):
        if rows and not chosen[role]:
            raise UserError(
                f"{table.name} has no column {names[role][0]!r}. Name one with --column {role}=HEADER. "
                + suggest(names[role][0], map(printable, sorted(headers)))
            )
    if unused := sorted(headers - set(chosen.values()) - {""}):
        log.warning(
            "Unused columns of %s: %s. To use one: --column PART=HEADER.",
            table.name,
            printable(", ".join(unused)),
        )
    tops = [
        str(row.get(chosen["image"] or "")).removeprefix("./").partition("/")[0].lower() for _, row in rows
    ]
    in_split_folders = len(set(tops)) > 1 and set(tops) <= SPLITS.keys()
    items, dims = [], set[int]()
    for (line, row), top in zip(rows, tops, strict=True):
        split = SPLITS[top] if in_split_folders else split
        try:
            items.append(
                _item({role: row.get(header or "\0") for role, header in chosen.items()}, find, split)
            )
            dims.update(() if items[-1].vector is None else [len(items[-1].vector)])
            if len(dims) > 1:
                raise ValueError(f"vectors have both {min(dims)} and {max(dims)} numbers")
        except ValueError as error:
            raise UserError(f"{table.name}, line {line}: {error}.") from None
    return items


def _item(cells: dict[str, Any], find: Callable[[str], File], split: str) -> Item:
    for role, cell in cells.items():
        if role != "vector" and isinstance(cell, list | dict):
            raise ValueError(f"its {role} must be one value, not {cell}")
    texts = {role: "" if cell is None else str(cell).strip() for role, cell in cells.items()}
    image, control, prompt = (
        find(texts[role].replace("\\", "/")) if texts[role] else None
        for role in ("image", "control", "prompt_image")
    )
    if image is None:
        raise ValueError("it names no image. Fill it in or remove the line")
    if texts["split"] and texts["split"].lower() not in SPLITS:
        raise ValueError(f"the split {texts['split']!r} is not train, validation or test")
    vector = _vector(cells["vector"]) if texts["vector"] else None
    split = SPLITS.get(texts["split"].lower(), split)
    return Item(
        image.name, image, label_of(cells["label"]), texts["caption"] or None, vector, control, prompt, split
    )


def _vector(cell: Any) -> np.ndarray:
    """A JSON list, or numbers between spaces. Without brackets a comma might be a decimal one."""
    numbers = cell
    try:
        if isinstance(cell, str):
            listed = cell.strip().startswith("[") and "," in cell
            numbers = cell.strip().strip("[]").split("," if listed else None)
        with np.errstate(over="ignore"):
            vector = np.atleast_1d(np.array(numbers, np.float32))
        if vector.ndim == 1 and len(vector) and np.isfinite(vector).all():
            return vector
    except (ValueError, TypeError, OverflowError):
        pass
    raise ValueError(
        f"the vector {printable(str(cell)[:60])} is not finite numbers written like [0.5, 2] or 0.5 2"
    )


def _json_rows(text: str, name: str) -> Rows:
    for line, record in enumerate(io.StringIO(text, newline=None), 1):
        if record.strip():
            try:
                yield line, {_plain(key): value for key, value in json.loads(record).items()}
            except (ValueError, AttributeError):
                raise UserError(f"{name}, line {line}: each line must hold one JSON object.") from None


def _csv_rows(text: str, name: str, image_columns: tuple[str, ...]) -> Rows:
    """The header is the first line that, under some delimiter, names the image column."""
    lines = io.StringIO(text, newline="").readlines()
    for start, line in enumerate(islice(lines, 50)):
        readings = {
            mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in ",;\t|"
        }
        marks = [mark for mark, cells in readings.items() if set(map(_plain, cells)) & set(image_columns)]
        if marks:
            return _records(lines, start, marks[0], name)
    raise UserError(
        f"{name} has no header line with a column {' or '.join(image_columns[:3])}. "
        "Add one, or name yours with --column image=HEADER."
    )


def _records(lines: list[str], start: int, delimiter: str, name: str) -> Rows:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = [_plain(cell) for cell in next(reader)]
        if repeated := [cell for cell in header if cell and header.count(cell) > 1]:
            raise csv.Error(f"two columns are called {repeated[0]!r}")
        width = max(column for column, cell in enumerate(header, 1) if cell)
        for cells in reader:
            if any(cell.strip() for cell in cells[width:]):
                raise csv.Error(
                    f"there are more cells than headers; put text that holds {delimiter!r} in quotes"
                )
            if any(cell.strip() for cell in cells) and [_plain(cell) for cell in cells] != header:
                yield start + reader.line_num, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise UserError(f"{name}, line {start + reader.line_num}: {error}.") from None
