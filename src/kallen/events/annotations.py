"""The text of LHE events that the arrays of `Events` do not model: attributes, tags and comments.

An annotation is copied verbatim into LHE output. Some of it repeats an array, such as `<scales mur>`. A checksum of
each such array is taken on reading, so that the writer can replace the text where a program has changed the array.
"""

import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kallen.events.events import Events

BEFORE, ATTRIBUTES, BODY, AFTER = range(4)
"""Columns of `Events.annotations`: the text before `<event`, inside that tag, after the particles, after `</event>`."""
VARIATIONS, SCALES, TRIALS, PARTON_COUNTS, PDF_INFO, GROUPS, HAS_VARIATIONS = range(7)
"""Columns of `Events.annotation_checksums`. The last is 1 if the annotation holds the text of the variations."""
WEIGHT_TAGS = "<wgt>", "<weights>", "<weight>", "#new weight"
"""The kinds of additional weights, in the order of the scanner's codes."""

_FLAGS = re.IGNORECASE | re.DOTALL
_PREFIX = rb"\s*(?:[\w.-]{1,40}:)?"
_VALUE = rb"""\s*=\s*(?:"[^"]*"|'[^']*'|[^\s/>]+)"""
_ATTRIBUTE = re.compile(rb"(?<![\w:.-])([\w:.-]++)" + _VALUE)
_SCALES_TAG = re.compile(rb"(<%sscales)\b([^<>]*)" % _PREFIX, _FLAGS)
_TAG = re.compile(rb"<%s(/?)%s([\w.-]+)[^<>]*>" % (rb"\s*", _PREFIX))
_COMMENT = re.compile(rb"<!--.*?-->|<!\[CDATA\[.*?]]>|#(new weight|[A-Za-z]\w*)?[^<\n]*", re.DOTALL)
_WEIGHTS = re.compile(
    rb"(?:<%s(?:wgt|weights?)(?:\s[^<>]*)?(?:/>|>[^<]*)|<\s*/%s(?:wgt|weights?)\s*>|<\s*/?%srwgt\b[^<>]*>"
    rb"|#new weight,[^<\n]*)\s*" % (_PREFIX, _PREFIX, _PREFIX),
    _FLAGS,
)
_GROUP_TAG = re.compile(rb"<\s*/?%seventgroup\b[^<>]*>\s*" % _PREFIX, _FLAGS)
_REPEATED_TEXT = {
    VARIATIONS: {BODY: _WEIGHTS},
    SCALES: {ATTRIBUTES: re.compile(rb"\s+mu[rf]2" + _VALUE, _FLAGS)},
    TRIALS: {ATTRIBUTES: re.compile(rb"\s+(?:trials|ntries)" + _VALUE, _FLAGS)},
    PARTON_COUNTS: {ATTRIBUTES: re.compile(rb"\s+npn?lo" + _VALUE, _FLAGS)},
    PDF_INFO: {BODY: re.compile(rb"#pdf\s[^<\n]*\n?", _FLAGS)},
    GROUPS: {BEFORE: _GROUP_TAG, AFTER: _GROUP_TAG},
}
"""For each checksum: the text that repeats its array, by column of the annotation."""
_SCALE_ATTRIBUTE = re.compile(rb"\s+mu[rf]" + _VALUE, _FLAGS)
_PARTICLE_SCALE = re.compile(rb"(\s+[\w:.-]*_)(\d+)(%s)" % _VALUE)
_MODELLED_ATTRIBUTES = {"trials", "ntries", "nplo", "npnlo", "mur2", "muf2"}


def _hash_rows(table: NDArray[np.float64], keys: list[int]) -> NDArray[np.uint64]:
    """Return an odd checksum of each row of `table`. `keys` identify the columns; NaN counts as an absent value."""
    bits = np.where(np.isnan(table), 0.0, table).view(np.uint64)
    factors = (2 * np.array(keys, np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    return 2 * ((bits ^ (bits >> 32)) @ factors) + 1


def compute_checksums(events: Events) -> NDArray[np.uint64]:
    """Return the checksums of the arrays that annotations can repeat, as (events, `HAS_VARIATIONS`)."""
    groups = events.group_indices
    tables: dict[int, list[Any]] = {
        SCALES: [events.mu_r, events.mu_f],
        TRIALS: [events.trials],
        PARTON_COUNTS: [events.parton_counts],
        PDF_INFO: [events.pdf_info],
        GROUPS: [find_group_edges(events), np.bincount(groups)[groups]],
    }
    checksums = np.ones((len(events), HAS_VARIATIONS), np.uint64)
    keys = [zlib.crc32(name.encode()) for name in events.variation_names]
    checksums[:, VARIATIONS] = _hash_rows(events.variations, keys)
    for column, arrays in tables.items():
        if arrays[0] is not None:
            table = np.column_stack(arrays).astype(np.float64)
            checksums[:, column] = _hash_rows(table, list(range(table.shape[1])))
    return checksums


def find_group_edges(events: Events) -> NDArray[np.int32]:
    """Return (events, 2) flags: whether each event is the first and the last of a group of several events."""
    continues = np.zeros(len(events) + 1, bool)
    continues[1:-1] = events.groups[1:] == events.groups[:-1]
    return np.column_stack([continues[1:] > continues[:-1], continues[1:] < continues[:-1]]).astype(np.int32)


def find_unchanged(events: Events) -> NDArray[np.bool_]:
    """Return, for each event and checksum, whether the array still has the value that the annotation states."""
    if events.annotation_checksums is None:
        return np.zeros((len(events), HAS_VARIATIONS), bool)
    return compute_checksums(events) == events.annotation_checksums[:, :HAS_VARIATIONS]


def update_annotations(events: Events) -> tuple[NDArray[np.object_], NDArray[np.bool_]]:
    """Return the annotations without outdated text, and for each checksum whether they state the array's value."""
    assert events.annotations is not None and events.annotation_checksums is not None
    annotations, is_stated = events.annotations.copy(), find_unchanged(events)
    for checksum, patterns in _REPEATED_TEXT.items():
        rows = np.flatnonzero(~is_stated[:, checksum])
        for column, pattern in patterns.items():
            if pattern.search(b"\0".join(texts := annotations[rows, column])):
                annotations[rows, column] = np.array([pattern.sub(b"", text) for text in texts], object)
    outdated = np.flatnonzero(~is_stated[:, SCALES])
    for row, mu_r, mu_f in zip(outdated, events.mu_r[outdated].tolist(), events.mu_f[outdated].tolist()):
        annotations[row, BODY], is_stated[row, SCALES] = _replace_scales(annotations[row, BODY], mu_r, mu_f)
    is_stated[:, VARIATIONS] &= events.annotation_checksums[:, HAS_VARIATIONS] == 1
    return annotations, is_stated


def _replace_scales(body: bytes, mu_r: float, mu_f: float) -> tuple[bytes, int]:
    """Put `mu_r` and `mu_f` into the `<scales>` tags of `body`. Return the text and the number of tags."""
    values = b' mur="%r" muf="%r"' % (mu_r, mu_f)
    return _SCALES_TAG.subn(lambda tag: tag[1] + values + _SCALE_ATTRIBUTE.sub(b"", tag[2]), body)


def renumber_particles(events: Events, is_kept: NDArray[np.bool_]) -> Events:
    """Adapt attributes such as `<scales pt_clust_5>`, which name a particle by its index, to the kept particles."""
    if events.annotations is None or not _PARTICLE_SCALE.search(b"\0".join(events.annotations[:, BODY])):
        return events
    annotations = events.annotations.copy()
    for row, (start, stop) in enumerate(zip(events.offsets, events.offsets[1:])):
        if not is_kept[start:stop].all():
            annotations[row, BODY] = _renumber_scales(annotations[row, BODY], is_kept[start:stop].tolist())
    return replace(events, annotations=annotations)


def _renumber_scales(body: bytes, is_kept: list[bool]) -> bytes:
    def renumber_attribute(attribute: re.Match[bytes]) -> bytes:
        if len(attribute[2]) > 9 or not 0 < (index := int(attribute[2])) <= len(is_kept):
            return attribute[0]
        return b"%s%d%s" % (attribute[1], sum(is_kept[:index]), attribute[3]) if is_kept[index - 1] else b""

    return _SCALES_TAG.sub(lambda tag: tag[1] + _PARTICLE_SCALE.sub(renumber_attribute, tag[2]), body)


def _select_distinct(texts: NDArray[np.object_]) -> list[bytes]:
    """Return one of each set of `texts` that differ only in their numbers and spaces."""
    shapes = b"\0".join(texts).translate(None, b"0123456789+-. ").split(b"\0")
    return list(dict(zip(shapes, texts.tolist())).values())


def list_unmodelled(events: Events) -> Iterator[str]:
    """Yield the names of the attributes, tags and comments in the annotations that no array of `events` holds."""
    if events.annotations is None:
        return
    modelled_tags = {"<scales>", "<rwgt>", "<eventgroup>", "#pdf", events.run.source.weight_tag}
    for text in _select_distinct(events.annotations[:, ATTRIBUTES]):
        names = (name.decode() for name in _ATTRIBUTE.findall(text))
        yield from (f"<event {name}>" for name in names if name.lower() not in _MODELLED_ATTRIBUTES)
    for column in (BEFORE, BODY, AFTER):
        for text in _select_distinct(events.annotations[:, column]):
            yield from (name for name in _list_markup(text) if name.lower() not in modelled_tags)


def _list_markup(text: bytes) -> Iterator[str]:
    for keyword in _COMMENT.findall(text):
        yield f"#{keyword.decode()}" if keyword else "comments"
    text = _COMMENT.sub(b"", text)
    yield from (f"<{name.decode()}>" for slash, name in _TAG.findall(text) if not slash)
    for _, attributes in _SCALES_TAG.findall(text):
        names = (name.decode() for name in _ATTRIBUTE.findall(attributes))
        yield from (f"<scales {name}>" for name in names if name.lower() not in ("mur", "muf"))
    if re.search(rb"(?:\A|</[^<>]*>|<scales[^<>]*>)\s*[^<\s]", text):
        yield "free text"


def list_outdated_weights(events: Events) -> list[str]:
    """Return the kinds of weights, other than the variations, that LHE output omits because the weights changed."""
    if events.annotations is None or not events.run.source.weight_tag:
        return []
    texts = _select_distinct(events.annotations[~find_unchanged(events)[:, VARIATIONS], BODY])
    names = {name.lower() for text in texts for name in _list_markup(text)}
    return [tag for tag in WEIGHT_TAGS if tag in names and tag != events.run.source.weight_tag]
