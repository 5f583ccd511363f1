"""How a delimited file separates and quotes its values."""

import re
from dataclasses import dataclass
from importlib.util import find_spec, module_from_spec
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from .source import SAMPLE_ROWS, check_width

_UNIT_SEPARATOR = "\x1f"


def _own_csv_module() -> Any:
    """The csv module refuses a cell over 128 KB. Lift that in a copy, not for the whole process."""
    spec: Any = find_spec("_csv")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)
    return module


csv = _own_csv_module()


def _quoted(cell: re.Match[str]) -> str:
    return '{}"{}"'.format(cell[1], cell[2].replace('"', '""'))


class CsvRow(NamedTuple):
    start: int  # Lines before it.
    end: int
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoting: bool | None = None

    @property
    def separator(self) -> str:
        """The one ASCII character that stands for the delimiter, as parsers take no more."""
        is_simple = len(self.delimiter) == 1 and self.delimiter.isascii()
        return self.delimiter if is_simple else _UNIT_SEPARATOR

    def standardise(self, text: str) -> str:
        """Rewrite lines as standard CSV, keeping their numbering."""
        if self.delimiter == " ":
            text = re.sub(r'("[^"\n]*")|^ +| +$|( ) +', r"\1\2", text, flags=re.MULTILINE)
        elif self.separator != self.delimiter:
            text = text.replace(self.delimiter, self.separator)
        if self.quoting is False:
            ends = rf"{re.escape(self.separator)}\n"
            return re.sub(rf'(?<![^{ends}])()([^"{ends}]*+"[^{ends}]*)', _quoted, text)
        if "\\" in text and '\\"' in text:  # One character is far quicker to rule out.
            # MySQL writes a quote as \". In standard CSV that pair can only end a value.
            escape = re.compile(rf'\\"[^"{re.escape(self.separator)}]')
            lines = text.split("\n")
            text = "\n".join(x.replace('\\"', '""') if escape.search(x) else x for x in lines)
        return self._quote_literal_quotes(text) if '"' in text else text

    def _quote_literal_quotes(self, text: str) -> str:
        """Protect an unquoted value such as ``"Weird Al" Yankovic``, whose quotes are its own."""
        ends = rf"\x{ord(self.separator):02x}\n"
        pattern = rf'(^|[{ends}])("[^"{ends}]+" *[^" {ends}][^{ends}]*)'
        # Arrow's search is many times faster than Python's, and nearly always finds nothing.
        if not pc.match_substring_regex(pa.scalar(text), pattern).as_py():
            return text
        return re.sub(pattern, _quoted, text)

    def rows(self, text: str) -> list[CsvRow]:
        """Parse a sample, leaving out its empty rows."""
        lines = self.standardise(text).split("\n")
        reader = csv.reader((line + "\n" for line in lines), delimiter=self.separator)
        rows, start = [], 0
        for cells in islice(reader, SAMPLE_ROWS):
            if any(cells := [cell.strip() for cell in cells]):
                rows.append(CsvRow(start, reader.line_num, cells))
            start = reader.line_num
        return rows

    def check_widths(self, text: str) -> None:
        """Refuse a row of too many columns before a parser has made an object of each."""
        lines = re.sub(r'"[^"]*"', "", text).split("\n")
        mark = self.delimiter if self.delimiter in text else self.separator
        check_width(1 + max(line.count(mark) for line in lines))
