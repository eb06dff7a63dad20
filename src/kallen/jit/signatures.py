"""Parameter types of kernels, and how annotated parameters become a flat list of machine words."""

import functools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np

from kallen.jit.table_list import TableList


class ParameterType(NamedTuple):
    """A C-contiguous array with `dimension_count` axes, or a scalar if that is 0."""

    dtype: np.dtype[Any]
    dimension_count: int = 0
    is_subroutine_table: bool = False
    table_type: Any = None
    """For a `TableList`, the named-tuple type of its tables."""

    def __str__(self) -> str:
        return f"a C-contiguous {self.dimension_count}-d {self.dtype} array"


_FLOAT64, _FLOAT32, _INT64, _INT32, _UINT8 = map(np.dtype, ("f8", "f4", "i8", "i4", "u1"))

# A NumPy array for the caller and in a scalar kernel; a `Memory` in a traced kernel.
FloatArray1D = Annotated[Any, ParameterType(_FLOAT64, 1)]
FloatArray2D = Annotated[Any, ParameterType(_FLOAT64, 2)]
FloatArray3D = Annotated[Any, ParameterType(_FLOAT64, 3)]
Float32Array1D = Annotated[Any, ParameterType(_FLOAT32, 1)]
IntArray1D = Annotated[Any, ParameterType(_INT64, 1)]
IntArray2D = Annotated[Any, ParameterType(_INT64, 2)]
IntArray3D = Annotated[Any, ParameterType(_INT64, 3)]
Int32Array1D = Annotated[Any, ParameterType(_INT32, 1)]
Int32Array2D = Annotated[Any, ParameterType(_INT32, 2)]
ByteArray1D = Annotated[Any, ParameterType(_UINT8, 1)]
Int = Annotated[Any, ParameterType(_INT64)]
Float = Annotated[Any, ParameterType(_FLOAT64)]
# A `SubroutineSelection` for the caller; in a kernel, a function of the variant's index and the arguments.
SubroutineTable = Annotated[Any, ParameterType(_INT64, 1, is_subroutine_table=True)]


@functools.cache
def get_parameter_hints(owner: Any) -> dict[str, Any]:
    """Return the annotations of a function's parameters or of a named tuple's fields."""
    return {name: hint for name, hint in get_type_hints(owner, include_extras=True).items() if name != "return"}


def flatten_parameters(owner: Any, prefix: str = "") -> dict[str, ParameterType]:
    """Return the type of each parameter of `owner` by name, with named tuples replaced by their fields."""
    parameters = {}
    for name, hint in get_parameter_hints(owner).items():
        if hasattr(hint, "_fields"):
            parameters.update(flatten_parameters(hint, f"{prefix}{name}."))
        elif get_origin(hint) is TableList:
            parameters[prefix + name] = ParameterType(_INT64, 2, table_type=get_args(hint)[0])
        else:
            parameters[prefix + name] = hint.__metadata__[0]
    return parameters


def count_subroutine_tables(owner: Any) -> int:
    """Return the number of `SubroutineTable` parameters of `owner`, including the fields of its table lists."""
    return sum(
        count_subroutine_tables(kind.table_type) if kind.table_type else kind.is_subroutine_table
        for kind in flatten_parameters(owner).values()
    )


def flatten_arguments(arguments: Sequence[Any]) -> list[Any]:
    """Return `arguments` in the order of `flatten_parameters`."""
    flat_arguments: list[Any] = []
    for argument in arguments:
        if isinstance(argument, tuple):
            flat_arguments += flatten_arguments(argument)
        else:
            flat_arguments.append(argument)
    return flat_arguments


def unflatten_arguments(owner: Any, flat_arguments: Iterator[Any]) -> list[Any]:
    """Invert `flatten_arguments` for the parameters of `owner`."""
    return [
        hint(*unflatten_arguments(hint, flat_arguments)) if hasattr(hint, "_fields") else next(flat_arguments)
        for hint in get_parameter_hints(owner).values()
    ]
