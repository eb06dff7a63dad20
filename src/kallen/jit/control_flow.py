"""Loops and branches of a traced kernel. All lanes of a block take the same path."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

from kallen.jit.memory import Memory, get_lane_indices
from kallen.jit.values import INT, Operand, Value, broadcast, convert_to_llvm, minimum, tracer, where


def loop(start: Operand, stop: Operand, step: Operand = 1, at_least_once: bool = False) -> Iterator[Value]:
    """`range` at run time, for a positive `step`.

    The body is traced once, so it passes results out through a `MutableVariable` or through memory.
    """
    builder = tracer.builder
    first, end, increment = convert_to_llvm(start, INT), convert_to_llvm(stop, INT), convert_to_llvm(step, INT)
    if at_least_once:
        builder.assume(builder.icmp_signed("<", first, end))
    entry, header, body, exit_block = builder.block, *(builder.append_basic_block() for _ in range(3))
    builder.branch(header)
    builder.position_at_end(header)
    index = builder.phi(INT)
    index.add_incoming(first, entry)
    builder.cbranch(builder.icmp_signed("<", index, end), body, exit_block)
    builder.position_at_end(body)
    yield Value(index)
    index.add_incoming(builder.add(index, increment, flags=["nsw"]), builder.block)
    builder.branch(header)
    builder.position_at_end(exit_block)


def loop_while(evaluate_condition: Callable[[], Value]) -> Iterator[None]:
    """`while` at run time. The condition is one truth value for all lanes."""
    builder = tracer.builder
    header, body, exit_block = (builder.append_basic_block() for _ in range(3))
    builder.branch(header)
    builder.position_at_end(header)
    builder.cbranch(evaluate_condition().raw, body, exit_block)
    builder.position_at_end(body)
    yield
    builder.branch(header)
    builder.position_at_end(exit_block)


def iterate_blocks(start: Operand, stop: Operand) -> Iterator[Value]:
    """Yield the positions from `start` to `stop`, one for each lane. Spare lanes repeat the last position."""
    if tracer.width == 1:
        yield from loop(start + tracer.thread_index, stop, tracer.thread_count)
        return
    for first in loop(start, stop, tracer.width):
        yield minimum(first + get_lane_indices(), stop - 1)


def iterate_grouped_positions(starts: Memory) -> Iterator[tuple[Value, Value]]:
    """Yield a group's index and a block of its positions, which run from `starts[group]` to `starts[group + 1]`."""
    if tracer.width == 1:
        # Threads run over all groups at once, so that small groups leave none idle.
        group_count = starts.shape[0] - 1
        for position in iterate_blocks(starts[0], starts[group_count]):
            yield search_sorted(lambda group: starts[group], group_count, position), position
        return
    for group in loop(0, starts.shape[0] - 1):
        for positions in iterate_blocks(starts[group], starts[group + 1]):
            yield group, positions


def iterate_grouped_blocks(rows: Memory, starts: Memory) -> Iterator[tuple[Value, Value]]:
    """Yield a group's index and a block of its rows, for the fields of a `RowGroups`."""
    for group, positions in iterate_grouped_positions(starts):
        yield group, rows[positions]


def search_sorted(get_item: Callable[[Operand], Operand], count: Operand, value: Operand) -> Operand:
    """Return the last index below `count` whose item is at most `value`, or 0. The items must be ascending."""
    low, remaining = MutableVariable(0, INT), MutableVariable(count, INT, is_uniform=True)
    for _ in loop_while(lambda: remaining.value > 1):
        half = remaining.value >> 1
        low.value = where(get_item(low.value + half) <= value, low.value + half, low.value)
        remaining.value -= half
    return low.value


def when(condition: Value) -> AbstractContextManager[object]:
    """`if` at run time. The condition is one truth value for all lanes."""
    return tracer.builder.if_then(condition.raw)


def switch(code: Value | int, cases: Sequence[Callable[[], object]] | Mapping[int, Callable[[], object]]) -> None:
    """Run `cases[code]`."""
    if isinstance(code, int):
        cases[code]()
        return
    builder = tracer.builder
    exit_block = builder.append_basic_block()
    instruction = builder.switch(code.raw, exit_block)
    for index, case in cases.items() if isinstance(cases, Mapping) else enumerate(cases):
        block = builder.append_basic_block()
        instruction.add_case(INT(index), block)
        builder.position_at_end(block)
        case()
        builder.branch(exit_block)
    builder.position_at_end(exit_block)


class MutableVariable:
    """A register that loops and branches update: one number for each lane, or one for all if `is_uniform`."""

    def __init__(self, initial_value: Operand, element_type: object, is_uniform: bool = False) -> None:
        self._element_type, self._is_uniform = element_type, is_uniform
        raw = self._convert(initial_value)
        with tracer.builder.goto_entry_block():
            self._address = tracer.builder.alloca(raw.type)
        tracer.builder.store(raw, self._address)

    def _convert(self, number: Operand) -> Operand:
        raw = convert_to_llvm(number, self._element_type)
        return raw if self._is_uniform else broadcast(raw)

    @property
    def value(self) -> Operand:
        return Value(tracer.builder.load(self._address))

    @value.setter
    def value(self, new_value: Operand) -> None:
        tracer.builder.store(self._convert(new_value), self._address)
