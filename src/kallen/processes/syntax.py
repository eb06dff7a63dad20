"""Tokenizer and recursive-descent parser for MadGraph's process syntax. It needs no model.

    chain    = "(" chain ")" | step {"," decay}
    decay    = "(" chain ")" | step
    step     = legs ">" [names {"|" names} ">"] legs {("/" | "$" | "$$") names}
    leg      = name ["{" helicities "}"]
    order    = name ["^2"] relation integer

Orders and "@" integer may stand anywhere after the first ">" of a step, and "@" also after the last ")".
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from kallen.utils.errors import InputError

MAX_CHARACTERS = 1000
MAX_NESTING = 10
_MAX_DIGITS = 9
MAX_PROCESS_NUMBER = 10**_MAX_DIGITS - 1

_TOKEN = re.compile(
    r"""(?P<polarisation>\{[^{}]*\})
    | (?P<relation>[<>!]=|=+|<)
    | (?P<symbol>\$\s*\$|\^\s*2|[>,()/$|@])
    | (?P<word>[^\s{}\[\]<>=!$^,()/|@]+)
    | (?P<invalid>\S)""",
    re.VERBOSE,
)
_UNSIGNED_INTEGER = re.compile(rf"[0-9]{{1,{_MAX_DIGITS}}}")
_INTEGER = re.compile(rf"-?{_UNSIGNED_INTEGER.pattern}")
_PROCESS_NUMBER = re.compile(r" ?@ ?[0-9]+")
_LOOP_OPTION = re.compile(r"\[[^\[\]]*\]")
_RELATIONS = ("=", "<=", "==", ">=", "<", ">")
_EXCLUSION_SYMBOLS = ("/", "$", "$$")


class _Token(NamedTuple):
    kind: str
    """A group name of `_TOKEN`; for a symbol, the symbol itself; "end" after the last token."""
    text: str
    offset: int


class LegSyntax(NamedTuple):
    """A particle or group `name`, and the text between the braces that follow it, if any."""

    name: str
    polarisation: str | None = None


class OrderSyntax(NamedTuple):
    """A constraint such as QED<=2 or, if `is_squared`, QED^2<=4."""

    name: str
    is_squared: bool
    relation: str
    power: int


@dataclass
class StepSyntax:
    """One production or decay step, with the decays of its final particles."""

    text: str = ""
    initial: list[LegSyntax] = field(default_factory=list)
    final: list[LegSyntax] = field(default_factory=list)
    required_s_channels: list[list[str]] = field(default_factory=list)
    """The alternatives that "|" separates. Each lists names that must all occur."""
    exclusions: dict[str, list[str]] = field(default_factory=lambda: {symbol: [] for symbol in _EXCLUSION_SYMBOLS})
    """The names after each of "/", "$" and "$$"."""
    orders: list[OrderSyntax] = field(default_factory=list)
    decays: list["StepSyntax"] = field(default_factory=list)

    @property
    def excludes_on_shell(self) -> bool:
        """Whether this step or one of its decays has "$"."""
        return bool(self.exclusions["$"]) or any(decay.excludes_on_shell for decay in self.decays)


class ProcessSyntax(NamedTuple):
    """A parsed process. `overall_orders` follow "@N" at the end of a decay chain, and constrain all steps together."""

    step: StepSyntax
    process_number: int | None
    overall_orders: list[OrderSyntax]
    unnumbered_text: str
    """The process without "@N". It keeps "@N" only if `overall_orders` need it as their separator."""


def parse_syntax(text: object) -> ProcessSyntax:
    """Parse the process `text`. Raise `InputError`, with the position, if it is invalid."""
    if not isinstance(text, str):
        raise InputError(f'process must be text such as "e+ e- > mu+ mu-", not {text!r}')
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"the process has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    line = " ".join(text.split()).removeprefix("generate ")
    if loop_option := _LOOP_OPTION.search(line):
        tree_line = " ".join(_LOOP_OPTION.sub(" ", line).split())
        raise InputError(
            f"Kallen does not support loop corrections such as '{loop_option[0]}'. "
            f"The tree-level process is '{tree_line}'"
        )
    return _Parser(line).parse_process()


class _Parser:
    """The parser's state for one `text`. Each `_parse` method consumes one rule of the grammar."""

    def __init__(self, text: str) -> None:
        self._text, self._index = text, 0
        self._tokens = [
            _Token(
                match[0].replace(" ", "") if match.lastgroup == "symbol" else str(match.lastgroup),
                match[0],
                match.start(),
            )
            for match in _TOKEN.finditer(text)
        ]
        self._process_number: int | None = None
        self._overall_orders: list[OrderSyntax] = []

    def parse_process(self) -> ProcessSyntax:
        step = self._parse_chain(depth=0)
        if self._peek().kind == "@":
            self._parse_process_number(step.orders)
        if self._peek().kind != "end":
            raise self._create_unexpected_token_error()
        if step.decays and self._overall_orders:
            return ProcessSyntax(step, self._process_number, self._overall_orders, self._text)
        step.orders += self._overall_orders
        return ProcessSyntax(step, self._process_number, [], _PROCESS_NUMBER.sub("", self._text))

    def _peek(self, distance: int = 0) -> _Token:
        index = self._index + distance
        return self._tokens[index] if index < len(self._tokens) else _Token("end", "", len(self._text))

    def _read_token(self) -> _Token:
        token = self._peek()
        self._index += 1
        return token

    def _accept(self, kind: str) -> bool:
        """Consume the next token if it has this `kind`, and return whether it had."""
        is_match = self._peek().kind == kind
        self._index += is_match
        return is_match

    def _create_error(self, message: str) -> InputError:
        return InputError(f"cannot parse '{self._text}' at character {self._peek().offset + 1}: {message}")

    def _create_unexpected_token_error(self) -> InputError:
        token = self._peek()
        if token.kind in ("(", ")", "end"):
            return self._create_error("the parentheses must match, and enclose a whole decay after a comma")
        hint = {
            ">": ". A step has at most two, as in 'e+ e- > z > mu+ mu-'; a comma precedes each decay",
            "|": ". It separates required s-channel particles, as in 'e+ e- > z | a > mu+ mu-'",
            "{": ". A polarisation follows a particle and ends with '}', as in 'w+{0}'",
            "!": ". Tagged particles exist only at NLO: remove the '!'",
        }.get(token.text[:1], "")
        return self._create_error(f"unexpected {token.text!r}{hint}")

    def _parse_chain(self, depth: int) -> StepSyntax:
        step = self._parse_decay(depth)
        while self._accept(","):
            step.decays.append(self._parse_decay(depth))
        return step

    def _parse_decay(self, depth: int) -> StepSyntax:
        if not self._accept("("):
            return self._parse_step()
        if depth == MAX_NESTING:
            raise InputError(f"the process nests more than {MAX_NESTING} parentheses")
        step = self._parse_chain(depth + 1)
        if not self._accept(")"):
            raise self._create_unexpected_token_error()
        return step

    def _parse_step(self) -> StepSyntax:
        step, start = StepSyntax(), self._peek().offset
        while self._peek().kind == "word":
            step.initial.append(self._parse_leg())
        if self._accept(">"):
            alternatives = [self._parse_legs(step)]
            while self._accept("|"):
                alternatives.append(self._parse_legs(step))
            if self._accept(">"):
                step.required_s_channels = [self._get_names(legs, "'>' or '|'") for legs in alternatives]
                alternatives = [self._parse_legs(step)]
            if len(alternatives) > 1:
                raise self._create_error("'|' must be between two '>', as in 'e+ e- > z | a > mu+ mu-'")
            step.final = alternatives[0]
            while (symbol := self._peek().kind) in _EXCLUSION_SYMBOLS:
                self._read_token()
                step.exclusions[symbol] += self._get_names(self._parse_legs(step), f"'{symbol}'")
        if self._peek().kind not in (",", ")", "end"):
            raise self._create_unexpected_token_error()
        step.text = self._text[start : self._peek().offset].strip()
        return step

    def _get_names(self, legs: list[LegSyntax], separator: str) -> list[str]:
        """Return the names of the propagators `legs`, which follow `separator`."""
        if not legs:
            raise self._create_error(f"expected a particle after {separator}")
        if any(leg.polarisation is not None for leg in legs):
            raise self._create_error("only an external or decaying particle can have a polarisation")
        return [leg.name for leg in legs]

    def _parse_legs(self, step: StepSyntax) -> list[LegSyntax]:
        """Parse legs up to the next symbol. Orders among them are added to `step`."""
        legs = []
        while (kind := self._peek().kind) in ("word", "@"):
            if kind == "@":
                self._parse_process_number(step.orders)
            elif self._is_order_next():
                step.orders.append(self._parse_order())
            else:
                legs.append(self._parse_leg())
        return legs

    def _parse_leg(self) -> LegSyntax:
        name = self._read_token().text
        return LegSyntax(name, self._read_token().text[1:-1] if self._peek().kind == "polarisation" else None)

    def _is_order_next(self) -> bool:
        """Return whether an order constraint starts at the next token.

        In 'z > 11 -11' the '>' is an arrow, because a particle follows the integer. In 'QED > 2' it is a relation.
        """
        distance = 0
        while self._peek(distance).kind == "word":
            if self._peek(distance + 1).kind in ("relation", "^2"):
                return True
            if self._peek(distance + 1).kind != ">" or not _INTEGER.fullmatch(self._peek(distance + 2).text):
                return False
            distance += 3
        return distance > 0 and self._peek(distance).kind != "polarisation"

    def _parse_order(self) -> OrderSyntax:
        name, is_squared = self._read_token().text, self._accept("^2")
        if self._peek().text not in _RELATIONS:
            raise self._create_error(f"the coupling order {name} needs one of the relations {' '.join(_RELATIONS)}")
        relation = self._read_token().text
        if not _INTEGER.fullmatch(self._peek().text):
            raise self._create_error(
                f"the coupling order {name} needs an integer of at most {_MAX_DIGITS} digits, as in QED<=2"
            )
        return OrderSyntax(name, is_squared, relation, int(self._read_token().text))

    def _parse_process_number(self, step_orders: list[OrderSyntax]) -> None:
        """Parse "@N" and the orders after it. They are overall orders at the end of the text, else `step_orders`."""
        self._read_token()
        if self._process_number is not None or not _UNSIGNED_INTEGER.fullmatch(self._peek().text):
            raise self._create_error(
                f"invalid process number. Give one '@N', where N is an integer from 0 to {MAX_PROCESS_NUMBER:,}"
            )
        self._process_number, orders = int(self._read_token().text), []
        while self._is_order_next():
            orders.append(self._parse_order())
        (self._overall_orders if self._peek().kind == "end" else step_orders).extend(orders)
