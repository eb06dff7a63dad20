"""The kernel that copies the annotations of scanned LHE events out of the file's text."""

import numpy as np
from numpy.typing import NDArray

from kallen.events.formats import lhe_scanner as scanner
from kallen.events.formats.number_parsing import TextBuffer, get_byte, skip_spaces, starts_with, to_byte_array
from kallen.jit.kernel import scalar_kernel
from kallen.jit.numba_backend import register_jit_function
from kallen.jit.signatures import ByteArray1D, FloatArray1D, Int, IntArray2D

_NUMBER_SIGN, _LINE_FEED, _CARRIAGE_RETURN, _SPACE = b"#\n\r "
_OPEN_WEIGHTS, _CLOSE_WEIGHTS, _EXTRA_COLUMNS = map(to_byte_array, (b"<rwgt>", b"</rwgt>", b"#extra "))


@register_jit_function
def _copy_bytes(target: TextBuffer, position: int, source: TextBuffer) -> int:
    for index in range(len(source)):
        target[position + index] = source[index]
    return position + len(source)


@register_jit_function
def _skip_spaces_backwards(text: TextBuffer, start: int, end: int) -> int:
    while end > start and get_byte(text, end - 1) <= _SPACE:
        end -= 1
    return end


@register_jit_function
def _copy_text(text: TextBuffer, start: int, end: int, output: TextBuffer, position: int) -> int:
    """Copy `text[start:end]` to `output[position:]` with Unix line ends, and return the position after it."""
    for index in range(start, end):
        character = get_byte(text, index)
        output[np.uint64(position)] = _LINE_FEED if character == _CARRIAGE_RETURN else character
        position += character != _CARRIAGE_RETURN or get_byte(text, index + 1) != _LINE_FEED
    return position


@register_jit_function
def _copy_lines(text: TextBuffer, start: int, end: int, output: TextBuffer, position: int) -> int:
    """As `_copy_text`, but without surrounding spaces, and with a final line end unless the text is blank."""
    start = skip_spaces(text, start)
    end = _skip_spaces_backwards(text, start, end)
    if start >= end:
        return position
    position = _copy_text(text, start, end, output, position)
    output[position] = _LINE_FEED
    return position + 1


@register_jit_function
def _copy_row_comments(
    text: TextBuffer, start: int, end: int, row: NDArray[np.float64], output: TextBuffer, position: int
) -> int:
    """Copy the comments and extra columns among the rows of numbers in `text[start:end]`. `row` is scratch memory."""
    column_count = scanner.EVENT_NUMBER_COUNT
    while start < end:
        position = _copy_lines(text, start, scanner.skip_filler(text, start), output, position)
        start, _, numbers_end, _ = scanner.read_row(text, start, row, column_count, 0)
        remainder = skip_spaces(text, numbers_end)
        if remainder < start and get_byte(text, remainder) != _NUMBER_SIGN:
            position = _copy_bytes(output, position, _EXTRA_COLUMNS)
        position, column_count = _copy_lines(text, numbers_end, start, output, position), scanner.PARTICLE_NUMBER_COUNT
    return position


@scalar_kernel
def _copy_annotations(
    text: ByteArray1D,
    spans: IntArray2D,
    omit_plain_weights: Int,
    row: FloatArray1D,
    is_omitted: ByteArray1D,
    output: ByteArray1D,
) -> int:
    """Write four zero-terminated texts for each event of `spans` to `output`, and return their total size."""
    position = 0
    for event in range(len(spans)):
        span = spans[event]
        position = _copy_lines(text, span[scanner.GAP_START], span[scanner.TAG_START], output, position)
        output[position] = 0
        position += 1
        if skip_spaces(text, span[scanner.ATTRIBUTES_START]) < span[scanner.TAG_END]:
            position = _copy_text(text, span[scanner.ATTRIBUTES_START], span[scanner.TAG_END], output, position)
        output[position] = 0
        position += 1
        start, end = span[scanner.ROWS_END], span[scanner.CLOSE_START]
        if span[scanner.HAS_ROW_COMMENTS]:
            position = _copy_row_comments(text, span[scanner.TAG_END] + 1, start, row, output, position)
        is_omitted[event] = False
        if omit_plain_weights and span[scanner.WEIGHTS_START] > 0:
            opening = _skip_spaces_backwards(text, start, span[scanner.WEIGHTS_START]) - len(_OPEN_WEIGHTS)
            closing = skip_spaces(text, span[scanner.WEIGHTS_END])
            if starts_with(text, opening, _OPEN_WEIGHTS) and starts_with(text, closing, _CLOSE_WEIGHTS):
                position = _copy_lines(text, start, opening, output, position)
                start, is_omitted[event] = closing + len(_CLOSE_WEIGHTS), True
        position = _copy_lines(text, start, end, output, position)
        output[position] = 0
        position = _copy_lines(text, span[scanner.AFTER_START], span[scanner.AFTER_END], output, position + 1)
        output[position] = 0
        position += 1
    return position


def extract_annotations(
    text: TextBuffer, spans: NDArray[np.int64], omit_plain_weights: bool
) -> tuple[NDArray[np.object_] | None, NDArray[np.bool_]]:
    """Return `Events.annotations` for the scanner's `spans`, or None if all are empty; and which omit their `<rwgt>`.

    With `omit_plain_weights`, a `<rwgt>` block is omitted if the writer can rebuild it from `Events.variations`.
    """
    # Every row and tag that is left out is longer than the prefix and the terminators that are added for it.
    output, is_omitted = np.empty(len(text), np.uint8), np.empty(len(spans), np.uint8)
    size = _copy_annotations(
        text, spans, int(omit_plain_weights), np.empty(scanner.PARTICLE_NUMBER_COUNT), is_omitted, output
    )
    if size == 4 * len(spans):
        return None, is_omitted.view(bool)
    return np.array(output[: size - 1].tobytes().split(b"\0"), object).reshape(-1, 4), is_omitted.view(bool)
