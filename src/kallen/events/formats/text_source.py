"""A text file of events, compressed or not, read in blocks; and errors that name a line of it."""

import logging
import lzma
import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from isal import isal_zlib
from xopen import xopen

from kallen.utils.errors import InputError

BLOCK_SIZE = 1 << 21
MAX_ELEMENT_SIZE = 1 << 28
"""The maximum size of a header, an event or an event group, in bytes."""


class TextSource:
    """`blocks` yields the decompressed text of `path`. It ends early, and sets `read_error`, if decompression fails."""

    def __init__(self, path: Path) -> None:
        self.path, self.read_error = path, ""
        self.blocks = self._read_blocks(BLOCK_SIZE)

    def _read_blocks(self, size: int) -> Iterator[bytes]:
        # Without a file name, xopen detects the compression from the content. Browsers decompress and keep the name.
        with self.path.open("rb") as named_file, open(named_file.fileno(), "rb", closefd=False) as unnamed_file:  # noqa: PTH123
            try:
                with xopen(unnamed_file, "rb", threads=0) as file:
                    while block := file.read(size):
                        yield block
            except (EOFError, OSError, zlib.error, isal_zlib.error, lzma.LZMAError) as error:  # type: ignore[misc]
                self.read_error = str(error)

    def read_more(self, text: bytes, start: int) -> bytes:
        """Return the next text after `text`, which starts at the offset `start`; empty at the end of the file.

        The result is at least as long as `text`, so that the total cost of repeated scans stays linear.
        """
        if len(text) > MAX_ELEMENT_SIZE:
            raise self.make_error(
                start, f"the element that starts here exceeds {MAX_ELEMENT_SIZE >> 20} MB: add its closing tag"
            )
        blocks = [block for _, block in zip(range(1 + len(text) // BLOCK_SIZE), self.blocks)]
        if self.read_error:
            raise self.make_error(
                None, f"the file is cut off or damaged ({self.read_error}): copy or generate it again"
            )
        return b"".join(blocks)

    def report_missing_end(self, closing: bytes, is_from_kallen: bool) -> None:
        """Report a missing `closing` line: an error if `is_from_kallen`, else a warning.

        Some other programs omit that line from complete files.
        """
        line = closing.decode().strip()
        if is_from_kallen:
            raise self.make_error(None, f"the file is cut off before its last line, {line}: copy or generate it again")
        logging.getLogger("kallen").warning("'%s' has no closing tag %s, so it may be truncated.", self.path, line)

    def make_error(self, offset: int | None, message: str) -> InputError:
        """Return an error for the line at `offset`, or for the last line if it is None.

        The file is read again to count its lines.
        """
        line_feed_count = carriage_return_count = byte_count = 0
        with closing(self._read_blocks(1 << 10 if offset is None else BLOCK_SIZE)) as blocks:  # type: ignore[type-var]
            for block in blocks:
                counted_text = block if offset is None else block[: offset - byte_count]
                line_feed_count, carriage_return_count, byte_count = (
                    line_feed_count + counted_text.count(b"\n"),
                    carriage_return_count + counted_text.count(b"\r"),
                    byte_count + len(counted_text),
                )
                if byte_count == offset:
                    break
        return InputError(f"'{self.path}', line {max(line_feed_count, carriage_return_count) + 1}: {message}")
