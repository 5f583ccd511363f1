"""Read text once, in blocks of whole lines, up to the limit on a line's length."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np

from ...common.limits import MAX_LINE_CHARACTERS
from ...common.messages import option
from .parts import Part, reporting_damage
from .source import SAMPLE_ROWS

BLOCK_CHARACTERS = 1 << 22


@dataclass(frozen=True)
class TextOptions:
    delimiter: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    encoding: str | None = None
    quoting: bool | None = None
    sample_lines: int = SAMPLE_ROWS  # How many to find the layout from.

    def __post_init__(self) -> None:
        if self.skip_rows < 0:
            raise ValueError(f"{option('skip_rows')} must be at least 0, not {self.skip_rows}")
        if self.delimiter is not None and (
            not self.delimiter or set(self.delimiter) & set('"\r\n')
        ):
            raise ValueError(f"{option('delimiter')} cannot be {self.delimiter!r}")
        if self.delimiter == r"\t":  # A shell passes the two characters.
            object.__setattr__(self, "delimiter", "\t")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"{option('encoding')} {self.encoding!r} is unknown") from None


class Text:
    """The text after the skipped rows. `start` is its first block, from which to lay it out."""

    def __init__(self, file: IO[str], options: TextOptions, codec: str | None) -> None:
        self._file = file
        self._codec = codec
        self.options = options
        with self._decoding():
            for _ in range(options.skip_rows):
                if not self._rest_of_line():
                    break
            self.start = self._block()

    def blocks(self, skip_lines: int = 0, *, quoted: bool = False) -> Iterator[tuple[int, str]]:
        """Yield each block with the number of its first line.

        With ``quoted``, a block does not end inside a quoted value that holds a line break.
        """
        line_number = 1 + self.options.skip_rows + skip_lines
        with self._decoding():
            block = self.start.split("\n", skip_lines)[-1] or self._block()
            self.start = ""
            while block:
                if quoted and occurrences('"', block) % 2:
                    block += self._through_closing_quote()
                yield line_number, block
                line_number += occurrences("\n", block)
                block = self._block()

    def _block(self) -> str:
        block = self._file.read(BLOCK_CHARACTERS)
        block += self._rest_of_line(begun=len(block) - block.rfind("\n") - 1)
        return _as_lines(block.removeprefix("\ufeff"))

    def _rest_of_line(self, begun: int = 0) -> str:
        room = MAX_LINE_CHARACTERS - begun
        rest = self._file.readline(room + 1)
        if len(rest) > room and not rest.endswith("\n"):
            raise ValueError(
                f"a line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters"
            )
        return rest

    def _through_closing_quote(self) -> str:
        """Read on, but not for ever: the quote may be an inch mark, which nothing closes."""
        lines = io.StringIO()
        while lines.tell() < MAX_LINE_CHARACTERS and (line := self._rest_of_line()):
            lines.write(line)
            if line.count('"') % 2:
                break
        return _as_lines(lines.getvalue())

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            with reporting_damage(self._codec):
                yield
        except UnicodeError:
            raise ValueError(
                f"this is not {self.options.encoding or 'UTF-8'} text; if it is other text, pass "
                f"{option('encoding')}, such as latin-1, cp1252 or utf-16; if it is Parquet, pass "
                f"{option('format', 'parquet')}; if it is compressed, its name must say so"
            ) from None


def _as_lines(block: str) -> str:
    if "\0" in block:
        raise UnicodeError
    if "\r" in block:  # Only a caller's text stream still has these.
        block = block.replace("\r\n", "\n").replace("\r", "\n")
    return block + "\n" if block and not block.endswith("\n") else block


@contextmanager
def open_text(part: Part, options: TextOptions) -> Iterator[Text]:
    with part.opened() as file:
        if isinstance(file.read(0), str):
            yield Text(file, options, None)
            return
        decoded = io.TextIOWrapper(file, options.encoding or "utf-8")
        try:
            yield Text(decoded, options, part.codec)
        finally:
            decoded.detach()  # Or it would close a caller's stream.


def occurrences(character: str, block: str) -> int:
    """Count an ASCII character, several times faster than ``str.count``."""
    if character not in block:
        return 0
    return int(np.count_nonzero(np.frombuffer(block.encode(), np.uint8) == ord(character)))
