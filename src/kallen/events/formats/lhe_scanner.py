"""The kernel that parses the events in a block of an LHE file.

Real files are not valid XML, so it looks only for the few tags that `Events` models, in any case and namespace. It
skips comments, CDATA and other text, and expands no entity.
"""

import numpy as np
from numpy.typing import NDArray

from kallen.events.formats.number_parsing import (
    PADDING,
    TextBuffer,
    get_byte,
    parse_number,
    skip_spaces,
    starts_with,
    to_byte_array,
)
from kallen.jit.kernel import scalar_kernel
from kallen.jit.numba_backend import register_jit_function
from kallen.jit.signatures import ByteArray1D, FloatArray1D, FloatArray2D, IntArray1D, IntArray2D

EVENT_NUMBER_COUNT, PARTICLE_NUMBER_COUNT = 6, 13
TRIALS, GROUP, MU_R, MU_F, NP_LO, NP_NLO, PDF_INFO = range(6, 13)
"""Columns of `events` after the numbers of the event's first row. A `#pdf` line fills seven from the last."""
EVENT_COLUMN_COUNT = PDF_INFO + 7
GAP_START, TAG_START, ATTRIBUTES_START, TAG_END, ROWS_END, CLOSE_START, AFTER_START, AFTER_END = range(8)
"""Columns of `spans`: offsets of the text since the previous event, of `<event`, of its attributes, of its `>`, of the
end of the particles, of `</event>`, and of the text up to a following `</eventgroup>`."""
WEIGHTS_START, WEIGHTS_END, HAS_ROW_COMMENTS, SPAN_COLUMN_COUNT = range(8, 12)
"""The offsets of the `<wgt>` tags, if all are consecutive and hold only an id and a number; else the start is ≤ 0."""
WGT, WEIGHTS, WEIGHT, POWHEG = range(4)
"""Kinds of additional weights."""
EVENT_INDEX, KIND, NAME_HASH, NAME_START, NAME_END = range(5)
"""Columns of `weight_table`, which has a row for each additional weight."""
COMPLETE, INSIDE_EVENT, INSIDE_COMMENT, NO_NUMBER, NOT_INTEGER, WRONG_ROW_COUNT, UNCLOSED, ZERO_BYTE = range(8)
UNOPENED, NEW_RUN = range(8, 10)
_SCALES, _EVENT, _EVENT_GROUP, _FILE, _OTHER = range(4, 9)
(
    _LESS_THAN,
    _GREATER_THAN,
    _SLASH,
    _COLON,
    _NUMBER_SIGN,
    _EQUALS,
    _LINE_FEED,
    _CARRIAGE_RETURN,
    _SPACE,
    _MINUS,
    _PLUS,
) = b"<>/:#=\n\r -+"
_QUOTE, _APOSTROPHE, _AMPERSAND = b"\"'&"
_TAG_NAMES = tuple(
    map(
        to_byte_array,
        (b"wgt", b"weights", b"weight", b"#new weight,", b"scales", b"event", b"eventgroup", b"leshouchesevents"),
    )
)
"""Indexed by kind."""
_COMMENT, _COMMENT_END, _CDATA, _CDATA_END = map(to_byte_array, (b"<!--", b"-->", b"<![cdata[", b"]]>"))
_ID, _NAME, _TRIALS, _TRIES, _MUR, _MUR2 = map(to_byte_array, (b"id", b"name", b"trials", b"ntries", b"mur", b"mur2"))
_MUF, _MUF2, _NP_LO, _NP_NLO, _PDF_COMMENT = map(to_byte_array, (b"muf", b"muf2", b"nplo", b"npnlo", b"#pdf"))
_PLAIN_WEIGHT, _CLOSE_WEIGHT = map(to_byte_array, (b"<wgt id=", b"</wgt>"))


@register_jit_function
def _is_line_end(text: TextBuffer, position: int) -> bool:
    return (
        get_byte(text, position) == _LINE_FEED
        or get_byte(text, position) == _CARRIAGE_RETURN
        or not get_byte(text, position)
    )


@register_jit_function
def _skip_comment(text: TextBuffer, position: int) -> int:
    """Return the position after the comment or CDATA section at `position`, or `position` if none starts there."""
    if not (starts_with(text, position, _COMMENT) or starts_with(text, position, _CDATA)):
        return position
    end = _COMMENT_END if starts_with(text, position, _COMMENT) else _CDATA_END
    while get_byte(text, position) and not starts_with(text, position, end):
        position += 1
    return position + len(end) if get_byte(text, position) else position


@register_jit_function
def skip_filler(text: TextBuffer, position: int) -> int:
    """Return the position after any spaces, XML comments and # comments at `position`."""
    while True:
        start = position = skip_spaces(text, position)
        if get_byte(text, position) == _NUMBER_SIGN:
            while not _is_line_end(text, position) and get_byte(text, position) != _LESS_THAN:
                position += 1
        elif get_byte(text, position) == _LESS_THAN:
            position = _skip_comment(text, position)
        if position == start:
            return position


@register_jit_function
def _is_name_character(text: TextBuffer, position: int) -> bool:
    return get_byte(text, position) > _SPACE and get_byte(text, position) not in (
        _LESS_THAN,
        _GREATER_THAN,
        _SLASH,
        _EQUALS,
    )


@register_jit_function
def _parse_tag(text: TextBuffer, position: int) -> tuple[int, bool, int, int]:
    """Parse the tag at `position`. Return its kind, whether it is a closing tag, its attributes' start, and its end.

    The end is the position of its >, or else of another < or of the end of the text.
    """
    position = skip_spaces(text, position + 1)
    is_closing = get_byte(text, position) == _SLASH
    position = name_start = skip_spaces(text, position + is_closing)
    while _is_name_character(text, position):
        position += 1
        name_start = position if get_byte(text, position - 1) == _COLON else name_start
    kind, end, quote = _OTHER, position, 0
    for index in range(len(_TAG_NAMES)):
        if position - name_start == len(_TAG_NAMES[index]) and starts_with(text, name_start, _TAG_NAMES[index]):
            kind = index
    previous_character = 0
    while kind != _OTHER and get_byte(text, end) and (quote or get_byte(text, end) not in (_LESS_THAN, _GREATER_THAN)):
        if quote and (get_byte(text, end) == quote or _is_line_end(text, end)):
            quote = 0
        elif not quote and previous_character == _EQUALS and get_byte(text, end) in (_QUOTE, _APOSTROPHE):
            quote = get_byte(text, end)
        previous_character = get_byte(text, end) if get_byte(text, end) > _SPACE else previous_character
        end += 1
    return kind, is_closing, position, end


@register_jit_function
def _find_empty_event_end(text: TextBuffer, position: int) -> int:
    """Return the position of the > of `</event>` if only filler precedes that tag, and otherwise 0."""
    position = skip_filler(text, position)
    if get_byte(text, position) != _LESS_THAN:
        return 0
    kind, is_closing, _, end = _parse_tag(text, position)
    return end if kind == _EVENT and is_closing and get_byte(text, end) == _GREATER_THAN else 0


@register_jit_function
def _find_attribute(
    text: TextBuffer, position: int, end: int, first_name: TextBuffer, second_name: TextBuffer
) -> tuple[int, int]:
    """Return the span of the value of the attribute with either name in `text[position:end]`; empty if absent."""
    while position < end:
        name_start = position = skip_spaces(text, position)
        while _is_name_character(text, position):
            position += 1
        expected_name = first_name if position - name_start == len(first_name) else second_name
        is_match = position - name_start == len(expected_name) and starts_with(text, name_start, expected_name)
        position = skip_spaces(text, position)
        if get_byte(text, position) != _EQUALS:
            position += position == name_start
            continue
        position = skip_spaces(text, position + 1)
        quote = get_byte(text, position)
        is_quoted = quote in (_QUOTE, _APOSTROPHE)
        start = position = position + is_quoted
        while position < end and (
            get_byte(text, position) != quote if is_quoted else get_byte(text, position) > _SPACE
        ):
            position += 1
        if is_match:
            return start, position
        position += is_quoted
    return end, end


@register_jit_function
def _parse_numeric_attribute(
    text: TextBuffer, position: int, end: int, first_name: TextBuffer, second_name: TextBuffer
) -> float:
    """Return the value of the attribute `first_name` or `second_name`, or NaN if it is absent."""
    return parse_number(text, skip_spaces(text, _find_attribute(text, position, end, first_name, second_name)[0]))[0]


@register_jit_function
def _parse_delimited_number(text: TextBuffer, position: int) -> tuple[float, int]:
    """As `parse_number`, but require a delimiter after the number. A sign is one, since columns can overflow."""
    value, end = parse_number(text, position)
    is_delimited = get_byte(text, end) <= _SPACE or get_byte(text, end) in (_LESS_THAN, _MINUS, _PLUS, _NUMBER_SIGN)
    return value, end if is_delimited else position


@register_jit_function
def read_row(
    text: TextBuffer, position: int, numbers: NDArray[np.float64], number_count: int, integer_count: int
) -> tuple[int, int, int, bool]:
    """Fill `numbers` with `number_count` numbers, of which the first `integer_count` must be integers.

    The row may wrap over lines. Extra columns are skipped, unless it wraps. Return the position, the status, the end of
    the numbers, and whether any text was skipped.
    """
    position = skip_spaces(text, position)
    start = skip_filler(text, position)
    has_skipped, position = start > position, start
    for index in range(number_count):
        position = skip_spaces(text, position)
        numbers[index], end = _parse_delimited_number(text, position)
        if end == position:
            return position, NO_NUMBER, position, False
        if index < integer_count and not (abs(numbers[index]) < 2**31 and numbers[index] == int(numbers[index])):
            return position, NOT_INTEGER, position, False
        position = end
    has_extra_numbers, numbers_end = False, position
    while not _is_line_end(text, position) and get_byte(text, position) != _LESS_THAN:
        has_extra_numbers |= _parse_delimited_number(text, position)[1] > position
        has_skipped |= get_byte(text, position) > _SPACE
        position += 1
    for index in range(start, position if has_extra_numbers else start):
        if _is_line_end(text, index):
            return start, WRONG_ROW_COUNT, position, False
    return position, COMPLETE, numbers_end, has_skipped


@register_jit_function
def _read_event_rows(
    text: TextBuffer, position: int, event: NDArray[np.float64], particles: NDArray[np.float64], first_particle: int
) -> tuple[int, int, bool]:
    """Read an event's first row into `event`, and its particles into `particles[first_particle:]`.

    Return the position, the status, and whether the rows contain comments or extra columns.
    """
    start = skip_filler(text, position)
    position, status, _, has_comments = read_row(text, position, event, EVENT_NUMBER_COUNT, 2)
    if status or event[0] < 0:
        return (position, status, False) if status else (start, WRONG_ROW_COUNT, False)
    for row in range(first_particle, first_particle + int(event[0])):
        position, status, _, has_skipped = read_row(text, position, particles[row], PARTICLE_NUMBER_COUNT, 6)
        if status:
            return position, status, False
        has_comments |= has_skipped
    has_surplus_row = (
        read_row(text, position, particles[first_particle + int(event[0])], PARTICLE_NUMBER_COUNT, 6)[1] == COMPLETE
    )
    return (start, WRONG_ROW_COUNT, False) if has_surplus_row else (position, COMPLETE, has_comments)


@register_jit_function
def _read_event_attributes(text: TextBuffer, start: int, end: int, event: NDArray[np.float64]) -> None:
    """Fill the optional columns of `event` from the attributes in `text[start:end]`, or with their defaults."""
    for column in range(MU_R, EVENT_COLUMN_COUNT):
        event[column] = np.nan
    event[TRIALS] = 1
    if start < end:
        trials = _parse_numeric_attribute(text, start, end, _TRIALS, _TRIES)
        event[TRIALS] = trials if trials >= 0 else 1
        event[MU_R] = np.sqrt(_parse_numeric_attribute(text, start, end, _MUR2, _MUR2))  # Sherpa's.
        event[MU_F] = np.sqrt(_parse_numeric_attribute(text, start, end, _MUF2, _MUF2))
        for column, name in ((NP_LO, _NP_LO), (NP_NLO, _NP_NLO)):
            count = _parse_numeric_attribute(text, start, end, name, name)
            event[column] = count if abs(count) < 2**31 and count == int(count) else np.nan


@register_jit_function
def _read_pdf_comment(text: TextBuffer, position: int, event: NDArray[np.float64]) -> None:
    """Fill the `PDF_INFO` columns of `event` with the seven numbers at `position`, or with NaN if any is invalid."""
    for column in range(PDF_INFO, EVENT_COLUMN_COUNT):
        start = skip_spaces(text, position)
        event[column], position = _parse_delimited_number(text, start)
        if position == start or not abs(event[column]) < 2**31:
            for invalid_column in range(PDF_INFO, EVENT_COLUMN_COUNT):
                event[invalid_column] = np.nan
            return


@register_jit_function
def _hash_text(text: TextBuffer, start: int, end: int) -> int:
    """Return a 64-bit FNV-style hash of `text[start:end]`."""
    name_hash = 0
    for position in range(start, end):
        name_hash = (name_hash ^ get_byte(text, position)) * 0x100000001B3
    return name_hash


@register_jit_function
def _read_weight_tag(
    text: TextBuffer,
    tag: tuple[int, int, int],
    event: int,
    weight_values: NDArray[np.float64],
    weight_table: NDArray[np.int64],
    row: int,
) -> tuple[int, int, int]:
    """Read the numbers of a weight `tag` into the tables from `row` on. Return the position, status and next row."""
    kind, attributes_start, position = tag
    start, end = _find_attribute(text, attributes_start, position, _ID, _NAME)
    name_hash, first_row, position = _hash_text(text, start, end), row, skip_filler(text, position + 1)
    while get_byte(text, position) != _LESS_THAN:
        weight_values[row], next_position = _parse_delimited_number(text, position)
        if next_position == position:
            return position, NO_NUMBER, row
        for column, value in enumerate((event, kind, name_hash + row - first_row, start, end)):
            weight_table[row, column] = value
        position, row = skip_filler(text, next_position), row + 1
    return position, COMPLETE, row


@register_jit_function
def _read_plain_weights(
    text: TextBuffer,
    position: int,
    event: int,
    weight_values: NDArray[np.float64],
    weight_table: NDArray[np.int64],
    row: int,
) -> tuple[int, int]:
    """Read consecutive tags of the exact form `<wgt id="NAME"> NUMBER </wgt>`. Return the position and the next row."""
    while starts_with(text, position, _PLAIN_WEIGHT):
        quote = get_byte(text, position + len(_PLAIN_WEIGHT))
        start = end = position + len(_PLAIN_WEIGHT) + 1
        if quote != _QUOTE and quote != _APOSTROPHE:  # noqa: PLR1714
            break
        while get_byte(text, end) >= _SPACE and get_byte(text, end) not in (
            _QUOTE,
            _APOSTROPHE,
            _LESS_THAN,
            _GREATER_THAN,
            _AMPERSAND,
        ):
            end += 1
        if end == start or get_byte(text, end) != quote or get_byte(text, end + 1) != _GREATER_THAN:
            break
        number_start = skip_spaces(text, end + 2)
        weight_values[row], number_end = parse_number(text, number_start)
        closing = skip_spaces(text, number_end)
        if np.isnan(weight_values[row]) or not starts_with(text, closing, _CLOSE_WEIGHT):
            break
        for column, value in enumerate((event, WGT, _hash_text(text, start, end), start, end)):
            weight_table[row, column] = value
        position, row = skip_spaces(text, closing + len(_CLOSE_WEIGHT)), row + 1
    return position, row


@register_jit_function
def _read_powheg_weight(
    text: TextBuffer,
    position: int,
    event: int,
    weight_values: NDArray[np.float64],
    weight_table: NDArray[np.int64],
    row: int,
) -> tuple[int, int, int]:
    """As `_read_weight_tag`, for POWHEG's `#new weight` line. The factors and PDFs after the value are its name."""
    position += len(_TAG_NAMES[POWHEG])
    while get_byte(text, position) > _SPACE:
        position += 1
    position = skip_spaces(text, position)
    weight_values[row], start = _parse_delimited_number(text, position)
    end = start
    while not _is_line_end(text, end) and get_byte(text, end) != _LESS_THAN:
        end += 1
    for column, value in enumerate((event, POWHEG, _hash_text(text, start, end), start, end)):
        weight_table[row, column] = value
    return (end, COMPLETE, row + 1) if start > position else (position, NO_NUMBER, row)


@scalar_kernel
def scan_events(
    text: ByteArray1D,
    events: FloatArray2D,
    spans: IntArray2D,
    particles: FloatArray2D,
    weight_values: FloatArray1D,
    weight_table: IntArray2D,
    results: IntArray1D,
) -> int:
    """Parse the complete events and groups of `text` into the tables, and return the status that ended the scan.

    `results` receives: the position after them; the counts of events, particles and additional weights; the group
    count, continued from its value on entry; whether the closing tag of the file follows the last event; the position
    at which the scan stopped; and the start and end of that closing tag.
    """
    position, gap_start, event_count, particle_count, weight_count, status = 0, 0, 0, 0, 0, COMPLETE
    is_in_event, is_in_group, group, is_file_closed = False, False, results[4], False
    while not status:
        while (
            get_byte(text, position)
            and get_byte(text, position) != _LESS_THAN
            and not (is_in_event and get_byte(text, position) == _NUMBER_SIGN)
        ):
            position += 1
        if not (is_in_event or is_in_group):
            results[0], results[1], results[2], results[3], results[4], results[5] = (
                gap_start,
                event_count,
                particle_count,
                weight_count,
                group,
                is_file_closed,
            )
        if not get_byte(text, position):
            break
        if get_byte(text, position) == _NUMBER_SIGN:
            if starts_with(text, position, _TAG_NAMES[POWHEG]):
                position, status, weight_count = _read_powheg_weight(
                    text, position, event_count - 1, weight_values, weight_table, weight_count
                )
                continue
            if starts_with(text, position, _PDF_COMMENT) and get_byte(text, position + len(_PDF_COMMENT)) <= _SPACE:
                _read_pdf_comment(text, position + len(_PDF_COMMENT), events[event_count - 1])
            position += 1
            continue
        if is_in_event:
            next_position, weight_count = _read_plain_weights(
                text, position, event_count - 1, weight_values, weight_table, weight_count
            )
            if next_position > position:
                spans[event_count - 1, WEIGHTS_START] = -1 if spans[event_count - 1, WEIGHTS_START] else position
                spans[event_count - 1, WEIGHTS_END] = position = next_position
                continue
        next_position = _skip_comment(text, position)
        if next_position > position:
            status, position = (
                (COMPLETE, next_position) if get_byte(text, next_position) else (INSIDE_COMMENT, position)
            )
            continue
        kind, is_closing, attributes_start, end = _parse_tag(text, position)
        is_opening = not is_closing and get_byte(text, end - 1) != _SLASH
        if not get_byte(text, end):
            status, position = INSIDE_EVENT, end
        elif kind == _OTHER or get_byte(text, end) != _GREATER_THAN:
            position = end
        elif kind == _SCALES:
            for column, name in ((MU_R, _MUR), (MU_F, _MUF)):
                scale = _parse_numeric_attribute(text, attributes_start, end, name, name)
                if is_in_event and scale > 0:
                    events[event_count - 1, column] = scale
            position = end
        elif kind < _SCALES:
            if is_in_event and is_opening:
                if kind == WGT:
                    spans[event_count - 1, WEIGHTS_START] = -1
                position, status, weight_count = _read_weight_tag(
                    text, (kind, attributes_start, end), event_count - 1, weight_values, weight_table, weight_count
                )
            else:
                position = end
        elif is_in_event and not (kind == _EVENT and is_closing):
            status = UNCLOSED
        elif kind == _EVENT and is_closing and not is_in_event:
            status = UNOPENED
        elif kind == _FILE and is_opening and is_file_closed:
            status = NEW_RUN
        elif kind == _EVENT and not is_closing and (not is_opening or _find_empty_event_end(text, end + 1)):
            end = _find_empty_event_end(text, end + 1) if is_opening else end
            gap_start, position = end + 1 if skip_spaces(text, gap_start) == position else gap_start, end
        elif kind == _EVENT and is_opening:
            for column, offset in enumerate(
                (results[8] if is_file_closed else gap_start, position, attributes_start, end)
            ):
                spans[event_count, column] = offset
            _read_event_attributes(text, attributes_start, end, events[event_count])
            position, status, spans[event_count, HAS_ROW_COMMENTS] = _read_event_rows(
                text, end + 1, events[event_count], particles, particle_count
            )
            spans[event_count, ROWS_END], spans[event_count, WEIGHTS_START], events[event_count, GROUP] = (
                position,
                0,
                group,
            )
            particle_count += 0 if status else int(events[event_count, 0])
            is_in_event, is_file_closed, event_count = True, False, event_count + 1
        else:
            if is_in_event:
                spans[event_count - 1, CLOSE_START] = position
                spans[event_count - 1, AFTER_START] = spans[event_count - 1, AFTER_END] = gap_start = end + 1
            elif is_closing and kind == _FILE and not is_file_closed:
                is_file_closed, results[7], results[8] = True, position, end + 1
            elif is_closing and is_in_group and event_count and events[event_count - 1, GROUP] == group:
                spans[event_count - 1, AFTER_END] = gap_start = end + 1
            group += (is_in_event and not is_in_group) or (is_in_group and kind != _EVENT)
            is_in_event, is_in_group, position = (
                False,
                is_in_group if kind == _EVENT else is_opening and kind == _EVENT_GROUP,
                end,
            )
    results[6] = position
    if status in (COMPLETE, INSIDE_EVENT, NO_NUMBER):
        # The block may end inside a token or a comment.
        while status == NO_NUMBER and get_byte(text, position) > _SPACE:
            position += 1
        if not get_byte(text, position):
            is_at_end = position == len(text) - PADDING
            return ZERO_BYTE if not is_at_end else INSIDE_EVENT if status or is_in_event or is_in_group else COMPLETE
    return status
