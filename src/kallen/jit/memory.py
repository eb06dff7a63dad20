"""Arrays inside a traced kernel."""

import ctypes
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike, NDArray

from kallen.jit.values import DOUBLE, INT, Operand, Value, broadcast, call_function, convert_to_llvm, tracer

_CACHE_LINE = 64


class Memory:
    """A C-contiguous array, indexed as in NumPy but never checked.

    An index may differ between lanes. Each lane then does its own load, because the processor's gather
    instruction is several times slower. Scratch arrays are instead read in slots: one number for each lane.
    """

    def __init__(self, pointer: Any, element: Any, shape: list[Operand]) -> None:
        self.pointer, self._element, self.shape = pointer, element, shape

    def __getitem__(self, index: Operand) -> Operand:
        loads = [tracer.builder.load(address) for address in self._get_addresses(index)]
        raw = loads[0]
        if len(loads) > 1:
            raw = ir.VectorType(self._element, tracer.width)(ir.Undefined)
            for lane, value in enumerate(loads):
                raw = tracer.builder.insert_element(raw, value, INT(lane))
        return Value(raw).astype(INT) if isinstance(self._element, ir.IntType) else Value(raw)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        """Store one value for each lane."""
        raw = broadcast(convert_to_llvm(value, self._element))
        for lane, address in enumerate(self._get_addresses(index)):
            tracer.builder.store(tracer.builder.extract_element(raw, INT(lane)) if tracer.width > 1 else raw, address)

    def load_four_consecutive(self, *index: Operand) -> list[Operand]:
        """Return each lane's four consecutive numbers from `index` on, with one load for each lane."""
        if tracer.width == 1:
            return [self[*index[:-1], index[-1] + k] for k in range(4)]
        vectors = [
            tracer.builder.load(self._cast_to_vector_pointer(address, 4), align=1)
            for address in self._get_addresses(index)
        ]
        while vectors[0].type.count < tracer.width:
            vectors = [_shuffle_vectors(a, b, range(2 * a.type.count)) for a, b in zip(vectors[::2], vectors[1::2])]
        for _ in range(2):
            pairs = list(zip(vectors[::2], vectors[1::2]))
            vectors = [_shuffle_vectors(a, b, range(first, 2 * tracer.width, 2)) for first in (0, 1) for a, b in pairs]
        return [Value(raw) for raw in vectors]

    def store_four_consecutive(self, index: tuple[Operand, ...], values: Sequence[Operand]) -> None:
        if tracer.width == 1:
            for k, value in enumerate(values):
                self[*index[:-1], index[-1] + k] = value
            return
        vectors, width = [broadcast(convert_to_llvm(value, self._element)) for value in values], tracer.width
        interleaved = [k // 2 + k % 2 * width for k in range(2 * width)]
        for _ in range(2):
            vectors = [
                _shuffle_vectors(a, b, half)
                for a, b in zip(vectors[:2], vectors[2:])
                for half in (interleaved[:width], interleaved[width:])
            ]
        for lane, address in enumerate(self._get_addresses(index)):
            vector, start = vectors[4 * lane // width], 4 * lane % width
            tracer.builder.store(
                _shuffle_vectors(vector, vector, range(start, start + 4)),
                self._cast_to_vector_pointer(address, 4),
                align=1,
            )

    def store_word(self, index: Operand, word: Operand) -> None:
        """Store 64 bits from the byte at `index` on. There is one lane, and the host is little-endian."""
        address = tracer.builder.bitcast(self._get_addresses(index)[0], INT.as_pointer())
        tracer.builder.store(convert_to_llvm(word, INT), address, align=1)

    def prefetch(self, index: Operand) -> None:
        """Prefetch the cache line at the flat `index`, which may lie beyond the array."""
        if tracer.width == 1:
            return
        address = tracer.builder.bitcast(
            tracer.builder.gep(self.pointer, [convert_to_llvm(index, INT)]), ir.IntType(8).as_pointer()
        )
        read_access, highest_locality, data_cache = (Value(ir.IntType(32)(flag)) for flag in (0, 3, 1))
        call_function("llvm.prefetch.p0", ir.VoidType(), Value(address), read_access, highest_locality, data_cache)

    def load(self, slot: Operand, count: int) -> list[Operand]:
        return [
            Value(tracer.builder.load(address, align=_get_slot_alignment()))
            for address in self._get_slot_addresses(slot, count)
        ]

    def load_slot(self, slot: Operand) -> Operand:
        return self.load(slot, 1)[0]

    def load_by_lane(self, slot: Operand) -> Operand:
        """Load from a `slot` that differs between lanes."""
        return self[slot * tracer.width + get_lane_indices()] if tracer.width > 1 else self.load_slot(slot)

    def store(self, slot: Operand, values: Iterable[Operand]) -> None:
        raws = [broadcast(convert_to_llvm(value, self._element)) for value in values]
        for raw, address in zip(raws, self._get_slot_addresses(slot, len(raws))):
            tracer.builder.store(raw, address, align=_get_slot_alignment())

    def _cast_to_vector_pointer(self, pointer: Any, count: int) -> Any:
        return tracer.builder.bitcast(pointer, ir.VectorType(self._element, count).as_pointer())

    def _get_slot_addresses(self, slot: Operand, count: int) -> list[Any]:
        if tracer.width == 1:  # Neighbouring threads read neighbouring numbers.
            return [
                self._get_addresses((slot + k) * tracer.thread_count + tracer.thread_index)[0] for k in range(count)
            ]
        first = tracer.builder.gep(
            self._cast_to_vector_pointer(self.pointer, tracer.width), [convert_to_llvm(slot, INT)], inbounds=True
        )
        return [tracer.builder.gep(first, [INT(k)], inbounds=True) for k in range(count)]

    def _get_addresses(self, index: Operand) -> list[Any]:
        """Return one address for each lane, or a single address if all lanes share `index`."""
        indices = [convert_to_llvm(position, INT) for position in (index if isinstance(index, tuple) else (index,))]
        assert len(indices) == len(self.shape)
        stride: Operand = 1
        shared_offset, lane_indices = 0, []
        for length, position in zip(reversed(self.shape), reversed(indices)):
            if isinstance(position.type, ir.VectorType):
                lane_indices.append((position, stride))
            else:
                shared_offset += Value(position) * stride
            stride = stride * length
        base = tracer.builder.gep(self.pointer, [convert_to_llvm(shared_offset, INT)], inbounds=True)
        offsets = (
            sum(
                Value(tracer.builder.extract_element(position, INT(lane))) * stride for position, stride in lane_indices
            )
            for lane in range(tracer.width if lane_indices else 1)
        )
        return [tracer.builder.gep(base, [convert_to_llvm(offset, INT)], inbounds=True) for offset in offsets]


def _get_slot_alignment() -> int | None:
    return 1 if tracer.width > 1 else None


def _shuffle_vectors(a: Any, b: Any, lane_indices: Iterable[int]) -> Any:
    lane_indices = list(lane_indices)
    return tracer.builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(lane_indices))(lane_indices))


def create_constant_array(values: NDArray[np.float64]) -> Memory:
    """Embed the one-dimensional `values` in the kernel's code."""
    module, array_type = tracer.builder.module, ir.ArrayType(DOUBLE, len(values))
    variable = ir.GlobalVariable(module, array_type, module.get_unique_name("constants"))
    variable.initializer, variable.global_constant, variable.linkage = array_type(values.tolist()), True, "private"
    return Memory(tracer.builder.bitcast(variable, DOUBLE.as_pointer()), DOUBLE, [len(values)])


def get_lane_indices() -> Value:
    return Value(ir.VectorType(INT, tracer.width)(list(range(tracer.width))))


@dataclass(frozen=True)
class Scratch:
    """Zeroed scratch memory, which the launch allocates for each of its lanes or threads."""

    slot_count: int
    dtype: DTypeLike = np.float64

    @property
    def size_per_lane(self) -> int:
        """In bytes."""
        return self.slot_count * np.dtype(self.dtype).itemsize

    def allocate(self, width: int) -> NDArray[Any]:
        """Return a host buffer for `width` lanes, aligned so that no slot straddles a cache line."""
        size = self.size_per_lane * width
        buffer = np.zeros(size + _CACHE_LINE, np.uint8)
        offset = -ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % _CACHE_LINE
        return buffer[offset : offset + size].view(self.dtype)
