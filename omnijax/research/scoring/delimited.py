"""CSV and TSV as spreadsheets and people save them. Cells stay text: 007 is not 7, and NA is not null."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from omnijax.errors import OmnijaxError
from omnijax.limits import Limits
from omnijax.research.scoring.tables import Columns, Row
from omnijax.research.text_files import UNDECODABLE, Line, read_lines

SEPARATORS = ",;\t|"
EXCEL_SEPARATOR = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
HEADER_SEARCH_LINES = 100
TITLE_ROWS = 3


class Cells(NamedTuple):
    line: int
    values: list[str]
    fault: str | None = None

    @property
    def filled(self) -> int:
        return sum(bool(value.strip()) for value in self.values)


def delimited_rows(path: Path, columns: Columns, limits: Limits) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), min(limits.body_bytes, 2**31 - 1)))
    lines = read_lines(path, limits)
    top = list(islice(lines, HEADER_SEARCH_LINES))
    separator, header = _find_header(path, top, columns)
    try:
        places = columns.places(header.values)
    except LookupError as error:
        raise OmnijaxError(f"{path}, line {header.line}: {header.fault or error}") from None
    width = len(header.values)
    for cells in _split(chain(top, lines), separator):
        line, values, fault = cells
        if line <= header.line or not (fault or cells.filled) or (values == header.values and header.filled > 1):
            continue
        row = places.row(line, values + [""] * (width - len(values)))
        if not fault and any(value.strip() for value in values[width:]):
            hint = f"a cell that holds {separator!r} needs double quotes around it"
            fault = f"the row has {len(values)} cells and the header {width}: {hint}"
        yield Row(line, None if UNDECODABLE in (row.id or "") else row.id, fault=fault) if fault else row


def _find_header(path: Path, top: Sequence[Line], columns: Columns) -> tuple[str, Cells]:
    """The first row that names the wanted columns, under whichever separator; failing that, the likeliest header."""
    separators = "\t" + SEPARATORS if path.suffix.lower() in (".tsv", ".tab") else SEPARATORS
    if top and (declared := EXCEL_SEPARATOR.fullmatch(top[0].text)):
        separators, top = declared[1], top[1:]
    readings = {
        separator: [cells for cells in _split(iter(top), separator) if cells.filled] for separator in separators
    }
    if not any(readings.values()):
        raise OmnijaxError(f"{path} is empty: a table starts with a row of column names")
    named, others = [], []
    for separator, rows in readings.items():
        for place, cells in enumerate(rows):
            # A title may be the very name of a column. A header of several cells, with such a row below, outranks it.
            heads_a_table = cells.filled > 1 and all(len(below.values) > 1 for below in rows[place + 1 : place + 2])
            rank = (place - TITLE_ROWS * heads_a_table, -cells.filled)
            (others if columns.missing_from(cells.values) else named).append((rank, separator, cells))
    _, separator, header = min(named or others, key=lambda found: found[0])
    return separator, header


def _split(lines: Iterator[Line], separator: str) -> Iterator[Cells]:
    """A row with broken quotes costs its first line only: the lines that it swallowed are read again."""
    again: deque[Line] = deque()
    taken: list[Line] = []

    def texts() -> Iterator[str]:
        while line := (again.popleft() if again else next(lines, None)):
            taken.append(line)
            yield line.text

    while True:
        try:
            for values in csv.reader(texts(), delimiter=separator, strict=True, skipinitialspace=True):
                yield Cells(taken[0].number, values, next((line.fault for line in taken if line.fault), None))
                taken.clear()
            return
        except csv.Error:
            first, *swallowed = taken
            again.extendleft(reversed(swallowed))
            taken.clear()
            if separator == "\t":  # many tools write TSV with no quoting at all
                yield Cells(first.number, first.text.removesuffix("\n").split(separator), first.fault)
            else:
                fault = 'a double quote is not closed, or text follows it: within quotes, write " as ""'
                yield Cells(first.number, first.text.partition('"')[0].split(separator)[:-1], first.fault or fault)
