"""Manifests that are tables: LJSpeech, filelists, Common Voice, CSV, TSV and Excel."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from io import BytesIO
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from ttskit.corpus.formats.paths import EXTENSION
from ttskit.corpus.formats.reading import Reading
from ttskit.corpus.formats.roles import guess, plain
from ttskit.corpus.table import pc
from ttskit.errors import DataError, require
from ttskit.files import read_blocks, read_lines

Row = tuple[int, list[str]]
_SEPARATORS = "|\t;,"
_SAMPLE = 100  # rows that settle a table's shape
_QUOTED_CELL = {
    "\t": re.compile(r'"(?<![^\t\n]")([^"\t]*(?:""[^"\t]*)*)"(?![^\t\n])'),
    "|": re.compile(r'"(?<![^|\n]")([^"\n]*(?:""[^"\n]*)*)"(?![^|\n])'),
}
# Lines of an id and a text with no separator of the usual kind: Festival's, and JSUT's.
_FESTIVAL = re.compile(r'\s*\(\s*(\S+)\s+"(.*)"\s*\)\s*')
_COLON = re.compile(r"\s*([\w./-]+) ?:(?![/\\])(.*)")


def _find_header(rows: list[Row], reading: Reading) -> int | None:
    """Return the index of the first row that names two known columns, one the audio or id."""
    for index, (_, cells) in enumerate(rows[:_SAMPLE]):
        named = reading.match([cell.strip('" ') for cell in cells])
        if named.get("audio") and not reading.text:  # which may be the only known column
            return index
        if (named.get("id") or named.get("audio")) and sum(map(bool, named.values())) > 1:
            return index
    return None


def _find_separator(lines: list[str], reading: Reading) -> tuple[str, list[str]]:
    """Return the separator, and the header's cells if there is one."""
    for separator in _SEPARATORS:
        rows = [(0, line.split(separator)) for line in lines]
        if (index := _find_header(rows, reading)) is not None:
            return separator if len(rows[index][1]) > 1 else ",", rows[index][1]
    # Pipes outrank the others, which a text may hold, unless they lie in a cell between tabs.
    piped = [line for line in lines if "|" in line and not re.match(r"[^|]*\S\t+[^\s|]", line)]
    if 2 * len(piped) >= len(lines):
        return "|", []
    firsts = Counter(found[0] for line in lines if (found := re.search(r"[|\t;,]", line)))
    return max(_SEPARATORS, key=lambda separator: firsts[separator]), []


def _unquote(path: Path, separator: str, reading: Reading) -> Iterator[Row]:
    lines = (line + "\n" for _, line in read_lines(path, encoding=reading.encoding))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        first = reader.line_num + 1
        try:
            row = next(reader)
            if len(row) == 1 and re.match(r"[^|]*\||[^\s,;]+[,;]\S", row[0]):
                # A spreadsheet took the whole line for one cell, and quoted it.
                pipes = separator == "|"
                row = row[0].split("|") if pipes else next(csv.reader(row, delimiter=separator))
            yield first, row
        except StopIteration:
            return
        except csv.Error as error:
            cause = f"a quotation mark is left open, up to line {reader.line_num} ({error})."
            reading.reject(path, first, f'{cause} Quote the cell, and double each " inside it.')


def _is_quoted(path: Path, separator: str, reading: Reading) -> bool:
    """Tell whether quotation marks between tabs or pipes follow the rules of CSV.

    Spreadsheets quote cells and scripts do not, so one stray mark shows that all are text.
    Between pipes, some cell must also have needed its quoting.
    """
    needed = separator == "\t"
    for _, block in read_blocks(path, encoding=reading.encoding):
        pieces = _QUOTED_CELL[separator].split(block)  # the cells are the odd ones
        if any('"' in rest for rest in pieces[::2]):
            return False
        needed = needed or any('"' in cell or separator in cell for cell in pieces[1::2])
    return needed


def _match_lines(lines: Iterable[tuple[int, str]], pattern: re.Pattern[str]) -> Iterator[Row]:
    for number, line in lines:
        cells = list(found.groups()) if (found := pattern.fullmatch(line)) else [line]
        yield number, [re.sub(r'\\(["\\])', r"\1", cell) for cell in cells]


def read(path: Path, reading: Reading) -> pa.Table:
    """Read delimited text, or lines such as `( id "text" )` and `id:text`."""
    options = {"encoding": reading.encoding}
    sample = list(islice((s for _, s in read_lines(path, **options) if s.strip()), _SAMPLE))
    separator, header = _find_separator(sample, reading)
    undivided = [line for line in sample if not re.search(r"[|\t]|^[!-~]+[,;]\S", line)]
    if not reading.text and sample == [s for s in undivided if re.search(EXTENSION, s.strip())]:
        separator = "|"  # a plain list of files, whose names may hold commas
    for pattern in _FESTIVAL, _COLON:
        if not header and 2 * len(list(filter(pattern.fullmatch, undivided))) > len(sample):
            return _tabulate(path, _match_lines(read_lines(path, **options), pattern), reading)
    quoted = separator in ",;" or all(line.startswith('"') for line in sample)  # ids too
    if not quoted and "client_id" not in map(plain, header):  # Common Voice never quotes
        quoted = _is_quoted(path, separator, reading)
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


def _guess_names(path: Path, columns: list[Any], reading: Reading) -> list[str]:
    """Name the columns of a file with no header. Raise or warn where their values do not tell."""
    if len(columns) <= 3 and reading.format == "ljspeech":
        return ["audio", "text", "normalized_text"][: len(columns)]
    roles, sure = guess(columns)
    names = [role or _unnamed(i) for i, role in enumerate(roles)]
    if not sure:
        usual = "format='ljspeech' for id|raw|normalized, or " * (len(names) == 3)
        raise DataError(
            f"{path}: cannot tell what the columns of {[c[0].as_py() for c in columns]} are. "
            f"Pass {usual}a name for each, in their order, such as columns={names}."
        )
    found = {i: pc.max(columns[i]).as_py() for i, role in enumerate(roles) if not role}
    if unsettled := [i for i in found if found[i]]:
        i = unsettled[0]
        advice = f"To accept that, pass columns={names}"
        if "speaker" not in names:
            advice += f"; for speakers, columns={[*names[:i], 'speaker', *names[i + 1 :]]}"
        reading.doubts.append(
            f"{path}: cannot tell what column {i + 1} is, with values such as {found[i]!r:.40}, "
            f"so it is kept as {names[i]!r}. {advice}."
        )
    return names


def _find_names(path: Path, sample: list[Row], reading: Reading) -> tuple[list[str], int]:
    """Return the columns' names, if the file or the caller gives any, and the first row of data."""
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
        raise DataError(
            f"{path} has no header with the names in columns={reading.columns}. Correct them, or "
            "list a name for each column of a file that has no header."
        )
    return [], 0


def _find_width(sample: list[Row]) -> tuple[int, int]:
    """Return how many cells most rows have, with and without last columns that are always empty."""
    rows = [cells for _, cells in sample if any(cells[1:])] or [["", ""]]
    width = Counter(map(len, rows)).most_common(1)[0][0]
    columns = zip(*(cells for cells in rows if len(cells) == width))
    return width, max([2, *(i for i, cells in enumerate(columns, 1) if "".join(cells).strip())])


def _typed(values: Any) -> Any:
    """Return an extra column as numbers if that loses nothing: "007" stays a string."""
    filled = pc.if_else(pc.equal(values, ""), None, values)
    for kind, rest in (pa.int64(), ""), (pa.float64(), r"(\.\d+)?(e[-+]\d+)?"):
        if pc.all(pc.match_substring_regex(filled, rf"^-?(0|[1-9]\d{{0,14}}){rest}$")).as_py():
            return filled.cast(kind)
    return values


def _is_title(cells: list[str]) -> bool:
    return not any(cells[1:]) and " " in cells[0].strip() and not re.search(EXTENSION, cells[0])


def _unnamed(index: int) -> str:
    return f"column_{index + 1}"


def _find_fault(row: list[str], needed: int, width: int) -> str:
    """Return what is wrong with a row, if anything is."""
    if width > 1 and (len(row) == 1 or (not row[1] and _is_title(row))):
        return "no transcript. Add it after a separator."
    if len(row) < needed or "".join(row[width:]).strip():
        return (
            f"{len(row)} fields found, {needed} expected. Look for a stray separator or line end."
        )
    return ""


def _tabulate(path: Path, rows: Iterator[Row], reading: Reading) -> pa.Table:
    sample = list(islice((row for row in rows if any(map(str.strip, row[1]))), _SAMPLE))
    names, first = _find_names(path, sample, reading)
    header = sample[first - 1][1] if first else None
    while len(names) > 1 and not names[-1]:
        names.pop()
    width, needed = _find_width(sample[first:])
    if names and not header and len(names) < needed and any(any(row[1:]) for _, row in sample):
        longer = [*names, *map(_unnamed, range(len(names), needed))]
        raise DataError(f"{path} has {needed} columns. Name each, such as columns={longer}.")
    if names:
        width = needed = len(names)
    if sample and sample[0][1][0] == "sep=" and not first:  # Excel's note of the separator
        del sample[0]
    for line, row in sample[: max(first - 1, 0)]:
        titled = sum(map(bool, row)) < min(width, 3)  # a title has fewer cells than a row
        if not titled or any(re.search(EXTENSION, cell.strip()) for cell in row):
            reading.reject(path, line, "it stands above the header. Move it down, or remove it.")
    lines, cells, chunks = [], [], []
    for line, row in chain(sample[first:], rows):
        if len(row) != width or not row[-1].strip() or row == header:
            if not "".join(row).strip() or row == header:  # files joined end to end repeat it
                continue
            bare = not reading.text and len(row) == 1 and re.search(EXTENSION, row[0].strip())
            if not bare and (cause := _find_fault(row, needed, width)):
                reading.reject(path, line, cause, row[0].strip())
                continue
            row = (row + [""] * width)[:width]
        lines.append(line)
        cells += row
        if len(cells) > 2**18:  # Arrow holds strings in far less memory than Python does
            chunks.append(pa.array(cells, pa.large_string()))
            cells = []
    if not lines:
        return pa.table({})
    flat = pa.concat_arrays([*chunks, pa.array(cells, pa.large_string())])
    values = [pc.utf8_trim_whitespace(flat[index::width]) for index in range(width)]
    while not names and len(values) > 2 and not pc.max(values[-1]).as_py():
        values.pop()
    names = names or _guess_names(path, values, reading)
    known, columns = {"raw_text", *chain(*reading.match(names).values())}, {}
    for index, (name, column) in enumerate(zip(names, values)):
        if name in columns:
            raise DataError(f"{path} has two columns named {name!r}. Rename one.")
        if name or pc.max(column).as_py():
            columns[name or _unnamed(index)] = column if name in known else _typed(column)
    return reading.table(path, lines, columns, numbered=not header)
