"""Counter-based uniform numbers: a function of seed, stream, index and axis alone."""

import hashlib
import math
import secrets
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kallen.jit.control_flow import iterate_blocks, loop
from kallen.jit.kernel import lane_kernel
from kallen.jit.signatures import FloatArray2D, Int, IntArray1D
from kallen.jit.values import Operand
from kallen.runtime.device import CPU, Device, get_array_namespace
from kallen.utils.validation import validate_integer

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def shift_right(bits: Operand, count: int) -> Operand:
    """Logical shift of 64 bits, for a traced integer or a uint64 array."""
    return (bits >> count) & (2 ** (64 - count) - 1)


def mix_bits(bits: Operand) -> Operand:
    """The output function of SplitMix64 (Steele, Lea and Flood, OOPSLA 2014), Stafford's variant 13."""
    bits = (bits ^ shift_right(bits, 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ shift_right(bits, 27)) * 0x94D049BB133111EB
    return bits ^ shift_right(bits, 31)


def convert_to_uniform(bits: Operand) -> Operand:
    """Map the top 52 of 64 bits to the open interval (0, 1)."""
    return (shift_right(bits, 12) + 0.5) * 2.0**-52


def compute_uniform(first_key: Operand, second_key: Operand, index: Operand, axis: Operand) -> Operand:
    """Trace one number of the stream with these keys.

    Each index seeds its own SplitMix64 sequence; the two keys keep streams from overlapping.
    """
    state = mix_bits(index * _GOLDEN_RATIO + first_key) ^ second_key
    return convert_to_uniform(mix_bits(state + axis * _GOLDEN_RATIO))


@lane_kernel(1)
def _fill_uniforms(first_key: Int, second_key: Int, indices: IntArray1D, uniforms: FloatArray2D) -> None:
    for row in iterate_blocks(0, indices.shape[0]):
        index = indices[row]
        for axis in loop(0, uniforms.shape[1]):
            uniforms[row, axis] = compute_uniform(first_key, second_key, index, axis)


@dataclass(frozen=True)
class Stream:
    """An unbounded table of numbers in the open interval (0, 1), with a row for each index."""

    seed: int
    name: str = ""

    @staticmethod
    def from_seed(seed: int | None) -> "Stream":
        """Return the root stream of a user's `seed`, or of a random seed for None."""
        return Stream(secrets.randbits(31) if seed is None else validate_integer("seed", seed, 0, 2**64 - 1))

    def branch(self, name: object) -> "Stream":
        """Return an independent stream. `name` is hashed into its keys, so another name gives other numbers."""
        return Stream(self.seed, f"{self.name}/{name}")

    def draw_uniforms(self, indices: NDArray[np.int64], axis_count: int) -> NDArray[np.float64]:
        """Return the first `axis_count` numbers of each row in `indices`, on the device of `indices`."""
        uniforms = get_array_namespace(indices).empty((len(indices), axis_count))
        _fill_uniforms(*self.keys, indices, uniforms)
        return uniforms

    def create_generator(self) -> np.random.Generator:
        """Return a NumPy generator for small draws outside kernels, such as a network's initial weights."""
        return np.random.default_rng([abs(key) for key in self.keys])

    @cached_property
    def keys(self) -> list[int]:
        digest = hashlib.blake2b(f"{self.seed}{self.name}".encode(), digest_size=16).digest()
        return np.frombuffer(digest, "<i8").tolist()


def draw_device_uniforms(device: Device, generator: np.random.Generator, *shape: int) -> NDArray[np.float64]:
    """Return uniform numbers on `device`: from `generator` on the CPU, and elsewhere from a stream that it seeds."""
    if device is CPU:
        return generator.random(shape)
    return Stream(int(generator.integers(2**63))).draw_uniforms(device.xp.arange(math.prod(shape)), 1).reshape(shape)
