"""Reading the header and init block of an LHE file, which may hold any text."""

import codecs
import re

import numpy as np

from kallen.events.formats.number_parsing import parse_numbers
from kallen.events.formats.text_source import TextSource
from kallen.events.run_info import ProcessInfo, RunInfo, WeightGroup

CLOSING = b"</LesHouchesEvents>\n"
_FLAGS = re.IGNORECASE | re.DOTALL
_COMMENT = rb"<!--.*?(?:-->|\Z)"
_TAG = rb"<\s*(?:[\w.-]{1,40}:)?%s(\s[^<>]*)?>"
_COMMENT_OR_CDATA = rb"%s|<!\[CDATA\[.*?(?:]]>|\Z)|" % _COMMENT
_NUMBERS_FOLLOW = rb"(?=(?:\s|#[^<\r\n]*+|<!--[^>]*>)*+[+-]?\d\S{0,40}\s+[+-]?\d\S{0,40}\s+[+-]?\.?\d)"
_FIRST_BLOCK = re.compile(
    _COMMENT_OR_CDATA
    + _TAG % rb"(init|event|eventgroup)"
    + rb"(?=(?:\s*+%s)?%s)" % (_TAG % rb"event", _NUMBERS_FOLLOW),
    _FLAGS,
)
"""Before the init block, a tag counts only if numbers follow it, because free text may mention tags."""
_FIRST_EVENT = re.compile(_COMMENT_OR_CDATA + rb"<[\s/]*(?:[\w.-]{1,40}:)?(event|eventgroup)[\s>/]", _FLAGS)
_DECLARATION = re.compile(_TAG % rb"(/?weightgroup|weight|weightinfo|generator|MGVersion)" + rb"([^<]*)", _FLAGS)
_ATTRIBUTE = re.compile(r"""(?<![\w:.-])([\w:.-]++)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s/]+))""")
_TOTAL_CROSS_SECTION = re.compile(rb"""xsecinfo\s[^<>]*?totxsec\s*=\s*["']([^"']*)""", _FLAGS)
_RECORD = re.compile(rb"<kallen>([^<]*)</kallen>")
_SLHA = re.compile(_TAG % rb"slha" + rb"(.*?)(?:</[\w:]*slha|\Z)", _FLAGS)


def read_header(source: TextSource, text: bytes, offset: int) -> tuple[RunInfo, bytes, int]:
    """Read `source` up to its first event. `text` has been read already, and starts at `offset`.

    Return the run, the text from the first event on, and the offset of that text in the file.
    """
    while True:
        first_block = event_tag = next((match for match in _FIRST_BLOCK.finditer(text) if match[1]), None)
        if init_tag := first_block if first_block and first_block[1].lower() == b"init" else None:
            event_tag = next((match for match in _FIRST_EVENT.finditer(text, init_tag.end()) if match[1]), None)
        if event_tag or not (next_text := source.read_more(text, offset)):
            break
        text += next_text
    if not first_block:
        raise source.make_error(
            offset + len(text.rstrip()), "the file ends before any <init> or <event> with numbers: is it cut off?"
        )
    header, start = (text[: event_tag.start()], event_tag.start()) if event_tag else (text, first_block.end())
    run = _parse_init(header[init_tag.end() :]) if init_tag else RunInfo()
    if run is None:
        raise source.make_error(
            offset + first_block.end(),
            "<init> must hold ten numbers, and then four for each process. Decimal marks must be points",
        )
    preamble = convert_line_ends(header.removeprefix(codecs.BOM_UTF8))
    return parse_header_metadata(run, header).replace_source(lhe_preamble=preamble), text[start:], offset + start


def convert_line_ends(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def parse_preamble(preamble: bytes) -> tuple[RunInfo, re.Match[bytes] | None]:
    """Return the run that the text before a file's first event describes, and the match of its `<init>` tag."""
    init_tag = next((match for match in _FIRST_BLOCK.finditer(preamble) if match[1]), None)
    run = _parse_init(preamble[init_tag.end() :]) if init_tag else None
    return parse_header_metadata(run or RunInfo(), preamble), init_tag


def parse_header_metadata(run: RunInfo, header: bytes) -> RunInfo:
    """Return `run` with the weight declarations, generator, SLHA text and record that `header` contains."""
    groups, generator = _parse_declarations(header := re.sub(_COMMENT, b"", header, flags=_FLAGS))
    slha = re.sub(rb"<!\[CDATA\[|]]>", b"", match[2]) if (match := _SLHA.search(header)) else b""
    record = match[1] if (match := _RECORD.search(header)) else b""
    return run._replace(
        weight_groups=groups, generator=generator or run.generator, slha=decode_text(slha), record=decode_text(record)
    )


def decode_text(text: bytes) -> str:
    """Return `text` as a string, stripped and with Unix line ends."""
    return "\n".join(text.decode(errors="replace").strip().splitlines())


def _parse_init(init_text: bytes) -> RunInfo | None:
    """Parse the text after `<init>`; None if it is invalid. It has a row for each process, or no rows at all."""
    body = re.sub(_COMMENT + rb"|#[^<\r\n]*", b" ", init_text, flags=_FLAGS).partition(b"<")[0]
    numbers = parse_numbers(body)
    process_rows = numbers[10 : 10 + (len(numbers) - 10) // 4 * 4].reshape(-1, 4)
    if len(numbers) < 10 or not np.isfinite([*numbers[:10], *process_rows[:, 3]]).all():
        return None
    if len(numbers) > 10 and len(process_rows) < abs(numbers[9]):
        return None
    run = RunInfo.from_init_block(numbers.tolist(), process_rows[: abs(int(numbers[9]))].tolist())
    if (
        not run.states_cross_section
        and (total := _TOTAL_CROSS_SECTION.search(init_text))
        and len(value := parse_numbers(total[1]))
    ):
        return run._replace(processes=[ProcessInfo(float(value[0]), 0.0, 0.0, 1)])
    return run


def _parse_declarations(header: bytes) -> tuple[list[WeightGroup], str]:
    """Return the weight groups that `header` declares, and the name and version of its first generator."""
    weights: dict[str, dict[str, str]] = {}
    groups, generators = [WeightGroup("", "", weights)], []
    for tag, attribute_text, content in _DECLARATION.findall(header):
        attributes = {
            key.lower(): "".join(values).strip() for key, *values in _ATTRIBUTE.findall(decode_text(attribute_text))
        }
        text = "" if attribute_text.endswith(b"/") else " ".join(decode_text(content).split())
        if tag.lower().endswith(b"weightgroup"):  # Weights after a closing tag get an unnamed group.
            groups.append(
                WeightGroup(
                    attributes.get("name", attributes.get("type", "")), attributes.get("combine", ""), weights := {}
                )
            )
        elif tag.lower().startswith(b"weight"):
            name = attributes.pop("id", "") or attributes.pop("name", "")
            weights[name] = attributes | {"text": text}
        elif tag.lower() == b"generator":
            generators.append(f"{attributes.get('name', text)} {attributes.get('version', '')}".strip())
        else:
            generators.append(f"MadGraph5_aMC@NLO {text.lstrip('# ')}")
    return [group for group in groups if group.weights], next(iter(generators), "")
