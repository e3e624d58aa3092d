"""Rows of cells: LJSpeech, filelists, Common Voice, CSV, TSV and Excel."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from io import BytesIO
from itertools import chain, islice
from pathlib import Path
from statistics import mean
from typing import Any

import pyarrow as pa

from ttskit.corpus.formats.paths import EXTENSION
from ttskit.corpus.formats.reading import Reading, plain
from ttskit.corpus.table import pc
from ttskit.errors import DataError, require
from ttskit.files import read_blocks, read_lines

Row = tuple[int, list[str]]
_SEPARATORS = "|\t;,"
_SAMPLE = 100  # rows that settle a table's shape
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"[^"\t]*(?:""[^"\t]*)*"(?![^\t\n])')


def _find_header(rows: list[Row], reading: Reading) -> int | None:
    """Return the index of the row that names the audio or id column, and one more."""
    for index, (_, cells) in enumerate(rows[:20]):
        named = reading.match([cell.strip('" ') for cell in cells])
        if (named.get("id") or named.get("audio")) and sum(map(bool, named.values())) > 1:
            return index
    return None


def _find_separator(lines: list[str], reading: Reading) -> tuple[str, list[str]]:
    """Return the separator, and the header's cells if there is one."""
    for separator in _SEPARATORS:
        rows = [(0, line.split(separator)) for line in lines]
        if (index := _find_header(rows, reading)) is not None:
            return separator, rows[index][1]
    if 2 * sum("|" in line for line in lines) >= len(lines):
        return "|", []
    firsts = Counter(found[0] for line in lines if (found := re.search(r"[|\t;,]", line)))
    return max(_SEPARATORS, key=lambda separator: firsts[separator]), []


def _unquote(path: Path, separator: str, reading: Reading) -> Iterator[Row]:
    lines = (line + "\n" for _, line in read_lines(path, encoding=reading.encoding))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        first = reader.line_num + 1
        try:
            yield first, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = f"a quotation mark is left open, up to line {reader.line_num} ({error})."
            reading.reject(path, first, f'{cause} Quote the cell, and double each " inside it.')


def read(path: Path, reading: Reading) -> pa.Table:
    """Read delimited text. Quotation marks are text between pipes and in Common Voice."""
    options = {"encoding": reading.encoding}
    sample = list(islice((s for _, s in read_lines(path, **options) if s.strip()), _SAMPLE))
    separator, header = _find_separator(sample, reading)
    quoted = separator in ",;" or all(line.startswith('"') for line in sample)  # ids too
    if separator == "\t" and not quoted and "client_id" not in map(plain, header):
        # Spreadsheets quote cells and scripts do not, so one stray mark shows that all are text.
        quoted = not any('"' in _QUOTED_CELL.sub("", s) for _, s in read_blocks(path, **options))
    rows = ((number, line.split(separator)) for number, line in read_lines(path, **options))
    return _tabulate(path, _unquote(path, separator, reading) if quoted else rows, reading)


def read_workbook(path: Path, reading: Reading) -> pa.Table:
    """Read the sheet that holds the corpus. A formula gives its saved value, else its text."""
    openpyxl = require("openpyxl", "Reading .xlsx")

    def spell(value: Any, formula: Any) -> str:
        value = formula if value is None else value
        return "" if value is None else f"{value:.15g}" if type(value) is float else str(value)

    try:
        data = path.read_bytes()
        books = [openpyxl.load_workbook(BytesIO(data), data_only=saved) for saved in (True, False)]
        sheets = [
            list(enumerate((list(map(spell, *row)) for row in zip(saved.values, typed.values)), 1))
            for saved, typed in zip(*(book.worksheets for book in books))
        ]
    except Exception as error:  # openpyxl's errors have no common base
        raise DataError(f"{path} is not an Excel workbook ({error}). Save it again.") from error
    sheets = [rows for rows in sheets if any(any(cells) for _, cells in rows)]
    sheets = [rows for rows in sheets if _find_header(rows, reading) is not None] or sheets
    if len(sheets) > 1:
        raise DataError(f"{path} has {len(sheets)} sheets of rows. Save each as its own file.")
    return _tabulate(path, chain(*sheets), reading)


def _is_prose(cell: str) -> bool:
    return cell.count(" ") > 1 or unicodedata.category(cell[-1:] or " ") in ("Po", "Pf")


def _guess_names(path: Path, rows: list[list[str]], reading: Reading) -> list[str]:
    """Return the roles of columns that have no header, where their contents settle them."""
    columns = [[cell.strip() for cell in column] for column in zip(*rows)]
    while len(columns) > 2 and not any(columns[-1]):
        columns.pop()
    if len(columns) <= 3 and reading.format == "ljspeech":
        return ["audio", "text", "normalized_text"][: len(columns)]

    def role(cells: list[str]) -> str:
        repeats = len(set(cells)) <= len(cells) / 2
        if all(re.fullmatch(r"\d+[.,]\d+", cell) for cell in cells):
            return "seconds"
        if all(re.fullmatch(r"[\w-]+", cell, re.ASCII) for cell in cells):
            return "speaker"
        prose = mean(map(_is_prose, cells)) >= 0.5
        return "text" if prose else "speaker" if repeats else "?"

    files = any(re.search(EXTENSION, cell) for cell in columns[0])
    names = ["audio" if files or role(columns[0]) != "text" else "?"]
    names += map(role, columns[1:]) if len(columns) > 2 else ["text"]
    if len(columns) > 2:
        pairs = [(a.lower()[:200], b.lower()[:200]) for a, b in zip(*columns[1:3]) if b]
        alike = mean([SequenceMatcher(None, *pair, False).ratio() for pair in pairs[:20]] or [0])
        if alike == 1 or (alike > 0.6 and "speaker" not in names[1:3]):
            names[1:3] = "text", "normalized_text"
    if "text" not in names or "?" in names or len(set(names)) < len(names):
        raise DataError(
            f"{path}: cannot tell what the columns of {rows[0]} are. Pass format='ljspeech' for "
            "id|raw|normalized, or name them, as in columns=['audio', 'speaker', 'text']."
        )
    return names


def _find_names(path: Path, sample: list[Row], reading: Reading) -> tuple[list[str], int]:
    """Return the columns' names, and the index of the first row of data."""
    index = _find_header(sample, reading)
    if reading.columns and not isinstance(reading.columns, Mapping):
        return list(reading.columns), 0 if index is None else index + 1
    rows = [cells for _, cells in sample if any(cells[1:])]
    if index is None and len(rows) > 1:
        # A header of unknown names: mere words, above rows that are numbered or name files.
        words = all(re.fullmatch(r"[^\W\d]*( [^\W\d]+)?", cell.strip()) for cell in rows[0])
        mark = EXTENSION + r"|\d" * (len(rows) > 3)
        named = any(map(reading.match(rows[0]).get, ("id", "audio", "text")))
        if words and (named or all(re.search(mark, cells[0]) for cells in rows[1:])):
            index = [cells for _, cells in sample].index(rows[0])
    if index is not None:
        return [cell.strip() for cell in sample[index][1]], index + 1
    if reading.columns:
        raise DataError(f"{path} has no header with the names in columns={reading.columns}.")
    if not rows:
        return ["audio", "text"], 0  # and every row lacks its text
    width = Counter(map(len, rows)).most_common(1)[0][0]
    return _guess_names(path, [cells for cells in rows if len(cells) == width], reading), 0


def _typed(values: Any) -> Any:
    """Return a further column as numbers if that loses nothing: "007" stays a string."""
    filled = pc.if_else(pc.equal(values, ""), None, values)
    for kind, rest in (pa.int64(), ""), (pa.float64(), r"(\.\d+)?(e[-+]\d+)?"):
        if pc.all(pc.match_substring_regex(filled, rf"^-?(0|[1-9]\d{{0,14}}){rest}$")).as_py():
            return filled.cast(kind)
    return values


def _is_title(cells: list[str]) -> bool:
    return not any(cells[1:]) and " " in cells[0].strip() and not re.search(EXTENSION, cells[0])


def _tabulate(path: Path, rows: Iterable[Row], reading: Reading) -> pa.Table:
    rows = (row for row in rows if any(map(str.strip, row[1])))
    sample = list(islice(rows, _SAMPLE))
    names, first = _find_names(path, sample, reading)
    header = sample[first - 1][1] if first else None
    while len(names) > 1 and not names[-1]:
        names.pop()
    width, lines, cells, chunks = len(names), [], [], []
    for line, row in sample[: max(first - 1, 0)]:  # a title is shorter than a row
        if sum(map(bool, row)) >= width:
            reading.reject(path, line, "it stands above the header. Move it down, or remove it.")
    for line, row in chain(sample[first:], rows):
        if width > 1 and (len(row) == 1 or (not row[1] and _is_title(row))):
            reading.reject(path, line, "no transcript. Add it after a separator.", row[0].strip())
        elif len(row) < width or (len(row) > width and any(map(str.strip, row[width:]))):
            cause = f"{len(row)} fields found, {width} expected. Look for a stray separator."
            reading.reject(path, line, cause, row[0].strip())
        elif row != header:  # files joined end to end repeat it
            lines.append(line)
            cells += row[:width]
            if len(cells) > 2**18:  # Arrow holds strings in far less memory than Python does
                chunks.append(pa.array(cells, pa.large_string()))
                cells = []
    flat = pa.concat_arrays([*chunks, pa.array(cells, pa.large_string())])
    known = set(chain(*reading.match(names).values()))
    columns = {}
    for index, name in enumerate(names):
        values = flat[index::width] if lines else flat
        if name in columns:
            raise DataError(f"{path} has two columns named {name!r}. Rename one.")
        if name or pc.any(pc.not_equal(values, "")).as_py():
            typed = values if name in known else _typed(pc.utf8_trim_whitespace(values))
            columns[name or f"column_{index + 1}"] = typed
    return reading.table(path, lines, columns)
