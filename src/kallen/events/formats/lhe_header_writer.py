"""Writing the header and init block of an LHE file, from a `RunInfo` and the preamble of the file that it came from."""

import html
import re
from collections.abc import Sequence

from kallen.events.formats.lhe_header import parse_preamble
from kallen.events.run_info import RunInfo, WeightGroup

_ROOT_TAG = b'<LesHouchesEvents version="3.0">\n'
_FLAGS = re.IGNORECASE | re.DOTALL
_ENTITY = re.compile("&(?:lt|gt|amp|quot|apos|#x27);")
_ATTRIBUTE_SPELLINGS = {key.lower(): key for key in ("MUR", "MUF", "PDF", "DYN_SCALE", "ALPSFACT")}
"""The reader converts attribute names to lower case."""
_STRUCTURAL_NAMES = {name.lower(): name for name in (b"LesHouchesEvents", b"header", b"init")}
_STRUCTURAL_TAG = re.compile(rb"<\s*(/?)\s*(?:[\w.-]{1,40}:)?(LesHouchesEvents|header|init)(?=[\s>])", _FLAGS)
_COMMENT = re.compile(rb"<!--.*?-->|#[^<\n]*", _FLAGS)
_INIT_ROWS = re.compile(
    rb"(?:\s|%s|(?:[-+.\d][-+.\dedq]*+|[-+]?nan|[-+]?inf\w*)(?![^\s<#]))*+" % _COMMENT.pattern, _FLAGS
)
_VERSION = re.compile(rb"""(<LesHouchesEvents[^<>]*\sversion\s*=\s*["'])[12][.\d]*""")


def _escape_text(value: object, quote: bool = False) -> str:
    """Escape `value` for XML. The reader expands no entity, so `value` may contain some already."""
    return html.escape(_ENTITY.sub(lambda match: html.unescape(match[0]), str(value)), quote)


def format_tag(tag_name: str, /, **attributes: object) -> str:
    pairs = (f' {key}="{_escape_text(value, quote=True)}"' for key, value in attributes.items())
    return f"<{tag_name}{''.join(pairs)}>"


def _format_element(tag_name: str, content: str) -> bytes:
    return f"<{tag_name}>\n{content}\n</{tag_name}>\n".encode() if content else b""


def _format_record(record: str) -> bytes:
    # JSON escapes rather than XML entities, so that a reader that only searches for tags finds none.
    escaped = record.replace("<", "\\u003c").replace("&", "\\u0026").replace("]]>", "]]\\u003e")
    return _format_element("kallen", escaped)


def _format_weight_groups(groups: Sequence[WeightGroup]) -> str:
    lines = []
    for group in groups:
        title = {key: value for key, value in {"name": group.name, "combine": group.combine}.items() if value}
        lines += [format_tag("weightgroup", **title)] * bool(title)
        for name, declaration in group.weights.items():
            attributes = {
                _ATTRIBUTE_SPELLINGS.get(key, key): value
                for key, value in declaration.items()
                if key not in ("id", "text")
            }
            description = _escape_text(declaration.get("text") or name)
            lines.append(f"{format_tag('weight', id=name, **attributes)} {description} </weight>")
        lines += ["</weightgroup>"] * bool(title)
    return "\n".join(lines)


def format_header(run: RunInfo) -> bytes:
    """Return a `<header>` element in valid XML with the record, SLHA text and weight declarations of `run`."""
    slha = _format_element("slha", _escape_text(run.slha))
    declarations = _format_element("initrwgt", _format_weight_groups(run.weight_groups))
    return b"<header>\n" + _format_record(run.record) + slha + declarations + b"</header>\n"


def _format_init_rows(run: RunInfo) -> bytes:
    beams = [*run.beams, *(f"{energy:.10e}" for energy in run.beam_energies), *run.pdf_groups, *run.pdf_sets]
    lines = [" ".join(map(str, [*beams, run.weighting_strategy, len(run.processes)]))]
    lines += ["{:.10e} {:.10e} {:.10e} {}".format(*contribution) for contribution in run.processes]
    return "\n".join([*lines, ""]).encode()


def build_preamble(run: RunInfo, header: bytes) -> bytes:
    """Return a preamble with the element `header`, and the init block of `run`."""
    return _ROOT_TAG + header + _format_init(run)


def _format_init(run: RunInfo) -> bytes:
    name, _, version = run.generator.partition(" ")
    generator = f"{format_tag('generator', name=name, version=version)}</generator>\n" if name else ""
    return b"<init>\n" + _format_init_rows(run) + generator.encode() + b"</init>\n"


def upgrade_version(preamble: bytes) -> bytes:
    """Declare version 3 of the format, without which Pythia ignores `<rwgt>` and `<scales>`."""
    return _VERSION.sub(rb"\g<1>3.0", preamble, count=1)


def format_preamble(run: RunInfo) -> bytes:
    """Return the text before the first event.

    The preamble of the source file is kept, and only the parts in which `run` differs from it are rewritten. It is
    dropped if `run` names another generator, since it then describes other events.
    """
    preamble = _STRUCTURAL_TAG.sub(
        lambda tag: b"<" + tag[1] + _STRUCTURAL_NAMES[tag[2].lower()], run.source.lhe_preamble
    )
    stated, init = parse_preamble(preamble) if preamble else (RunInfo(), None)
    if not preamble or stated.generator != run.generator:
        return build_preamble(run, format_header(run))
    if init:
        rows = _INIT_ROWS.match(preamble, init.end())
        assert rows
        comments = b"".join(comment + b"\n" for comment in _COMMENT.findall(rows[0]))
        head, tail = _end_line(preamble[: init.start()]), _end_line(preamble[rows.end() :])
        if stated.processes != list(run.processes):
            tail = _remove_elements(b"xsecinfo", tail)
        init_block = init[0] + b"\n" + _format_init_rows(run) + comments + tail
    else:
        head, init_block = _end_line(preamble), _format_init(run._replace(generator=""))
    head = head if b"<LesHouchesEvents" in head else _ROOT_TAG + head
    return _update_header(head, init_block, stated, run)


def _update_header(head: bytes, init_block: bytes, stated: RunInfo, run: RunInfo) -> bytes:
    """Join the text before `<init>` and the rest, with those elements replaced in which `run` differs from `stated`."""
    replacements = {}
    if run.record != stated.record:
        replacements[b"kallen"] = _format_record(run.record)
    if run.slha != stated.slha:
        replacements[b"slha"] = _format_element("slha", _escape_text(run.slha))
    groups, stated_count = list(run.weight_groups), len(stated.weight_groups)
    if groups != stated.weight_groups:
        head = upgrade_version(head)
        if b"</initrwgt>" in head and groups[:stated_count] == stated.weight_groups:
            head = _insert_before(b"</initrwgt>", _format_weight_groups(groups[stated_count:]).encode() + b"\n", head)
        else:
            replacements[b"initrwgt"] = _format_element("initrwgt", _format_weight_groups(groups))
    for tag_name in replacements:
        head, init_block = _remove_elements(tag_name, head), _remove_elements(tag_name, init_block)
    if elements := b"".join(replacements.values()):
        head = _insert_before(b"</header>", elements, head if b"</header>" in head else head + b"<header>\n</header>\n")
    return head + init_block


def _end_line(text: bytes) -> bytes:
    return text.rstrip(b" \t").removesuffix(b"\n") + b"\n" if text else b""


def _insert_before(closing_tag: bytes, insertion: bytes, text: bytes) -> bytes:
    before, _, after = text.rpartition(closing_tag)
    return _end_line(before) + insertion + closing_tag + after


def _remove_elements(tag_name: bytes, text: bytes) -> bytes:
    pattern = rb"<%s(?:\s[^<>]*?)?(?:/>|>.*?</%s\s*>)\n?" % (tag_name, tag_name)
    return re.sub(pattern, b"", text, flags=_FLAGS)
