"""Expansion of a UFO Lorentz structure into a sum of products of Lorentz scalars.

The conventions are those of ALOHA (arXiv:1108.2041), which MadGraph uses: the chiral basis with ψ = (ψ_L, ψ_R),
ε⁰¹²³ = −1, Sigma = i [γ, γ] / 4, and P(μ, k) for the outgoing momentum of leg k. The first, third, … fermion of a
vertex is a column spinor ψ, and the second, fourth, … is a row spinor, which is written ψᵀ C.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kallen.models.expressions import Call, Expression, Name, Number, Power, Product, Sum, format_expression
from kallen.utils.errors import InputError

Symbol = tuple[Any, ...]
"""A four-vector: ("field", leg), ("tensor", leg, 0 or 1) for an index of a spin-2 field, ("momentum", leg) for an
incoming momentum, ("basis", μ) for a unit vector, or ("dummy", n) for one end of a summed index."""

FORM_FACTOR_FUNCTIONS = frozenset({"sqrt", "exp", "log", "sin", "cos", "abs", "re", "im", "complexconjugate"})
_MAX_MONOMIALS = 10_000
_MAX_COEFFICIENT = 1e100
"""The limit on a coefficient and on its inverse, so that ratios of coefficients are finite."""
_INDEX_COUNTS = {
    "Metric": (2, 0),
    "IdentityL": (2, 0),
    "Epsilon": (4, 0),
    "P": (1, 0),
    "TimeAxis": (1, 0),
    "Gamma": (1, 2),
    "Sigma": (2, 2),
    **dict.fromkeys(("PSlash", "Identity", "Gamma5", "ProjM", "ProjP", "C"), (0, 2)),
}
"""The numbers of Lorentz and spinor indices. `TimeAxis` is (1, 0, 0, 0), for the helicities of a decaying particle."""
_CHIRAL_EIGENVALUES = {"Identity": (1, 1), "Gamma5": (-1, 1), "ProjM": (1, 0), "ProjP": (0, 1)}


class Atom(NamedTuple):
    """A Lorentz scalar. All kinds but "function" are linear in each four-vector of `slots`.

    "dot" and "epsilon" contract their slots. "scalar" is the field of the leg `header[0]`. "chain" is
    ψᵀ C (γ·slots[0]) (γ·slots[1]) … ψ for the two legs in `header`. "function" is a form factor: `header[0]` is the
    text of (symbols, tree), and `slots` has the vectors for which those symbols stand.
    """

    kind: str
    header: tuple[Any, ...]
    slots: tuple[Symbol, ...]


class Monomial(NamedTuple):
    """coefficient · Π atoms, with the chiral half that it reads from each leg. The spinors anticommute."""

    coefficient: complex
    atoms: tuple[Atom, ...]
    halves: tuple[int, ...]


class _Factor(NamedTuple):
    name: str
    lorentz_indices: tuple[Hashable, ...] = ()
    spinor_indices: tuple[Hashable, ...] = ()
    value: Any = None
    """The symbol of a "vector", or the tree of a "function"."""


_Term = tuple[complex, tuple[_Factor, ...]]


def expand_monomials(expression: Expression, twice_spins: Sequence[int]) -> list[Monomial]:
    """Return the monomials of `expression`, contracted with a field for each entry of `twice_spins`."""
    fields = []
    for leg, twice_spin in enumerate(twice_spins):
        if twice_spin == 2:
            fields.append(_Factor("vector", (leg + 1,), value=("field", leg)))
        elif twice_spin == 4:
            fields += [_Factor("vector", (1001 + 1000 * k + leg,), value=("tensor", leg, k)) for k in (0, 1)]
        elif twice_spin > 2:
            raise InputError(f"leg {leg + 1} has spin {twice_spin}/2, and only spins 0, 1/2, 1 and 2 are supported")
    scalars = [Atom("scalar", (leg,), ()) for leg, twice_spin in enumerate(twice_spins) if not twice_spin]
    fermion_legs = [leg for leg, twice_spin in enumerate(twice_spins) if twice_spin == 1]
    monomials = []
    for coefficient, factors in _Expander(len(twice_spins)).expand_terms(expression):
        trace, atoms, matrices = _contract_lorentz_indices([*factors, *fields])
        for choice in itertools.product(*_find_chains(matrices, fermion_legs)):
            total, halves = coefficient * trace, [0] * len(twice_spins)
            for factor, chain, column_half in choice:
                total *= factor
                row_leg, column_leg = chain.header
                halves[row_leg], halves[column_leg] = (column_half + len(chain.slots)) % 2, column_half
            monomials.append(Monomial(total, (*scalars, *atoms, *(chain for _, chain, _ in choice)), tuple(halves)))
    return monomials


def compute_permutation_sign(items: Sequence[Any]) -> int:
    """Return the sign of the permutation that sorts `items`."""
    return (-1) ** sum(a > b for a, b in itertools.combinations(items, 2))


def sort_atoms(atoms: Iterable[Atom]) -> tuple[int, tuple[Atom, ...]]:
    """Return a sign, and `atoms` with their slots in canonical order. The sign is 0 if the product vanishes."""
    sign, ordered_atoms = 1, []
    for kind, header, slots in atoms:
        if kind == "epsilon":
            sign *= compute_permutation_sign(slots) * (len(set(slots)) == len(slots))
        ordered_atoms.append(Atom(kind, header, tuple(sorted(slots)) if kind in ("dot", "epsilon") else slots))
    return sign, tuple(sorted(ordered_atoms))


def map_calls(expression: Expression, replace_call: Callable[[Call], Expression]) -> Expression:
    """Return `expression` with `replace_call` applied to every call, innermost first."""
    match expression:
        case Call(function, arguments):
            return replace_call(Call(function, tuple(map_calls(argument, replace_call) for argument in arguments)))
        case Sum(operands) | Product(operands):
            return type(expression)(tuple(map_calls(operand, replace_call) for operand in operands))
        case Power(base, exponent):
            return Power(map_calls(base, replace_call), map_calls(exponent, replace_call))
    return expression


def _validate_coefficient(number: complex) -> complex:
    if number and not 1 / _MAX_COEFFICIENT <= max(abs(number.real), abs(number.imag)) <= _MAX_COEFFICIENT:
        raise InputError(f"the factor {number} is too large or too small: move it to the coupling")
    return number


def _contains_tensor(expression: Expression) -> bool:
    match expression:
        case Call(function, arguments):
            return function in _INDEX_COUNTS or any(map(_contains_tensor, arguments))
        case Sum(operands) | Product(operands):
            return any(map(_contains_tensor, operands))
        case Power(base, exponent):
            return _contains_tensor(base) or _contains_tensor(exponent)
    return False


def _count_indices(factors: Iterable[_Factor]) -> tuple[Counter[Hashable], Counter[Hashable]]:
    """Return how often each Lorentz index and each spinor index occurs."""
    lorentz_indices, spinor_indices = list[Hashable](), list[Hashable]()
    for factor in factors:
        lorentz_indices += factor.lorentz_indices
        spinor_indices += factor.spinor_indices
    return Counter(lorentz_indices), Counter(spinor_indices)


class _Expander:
    """Multiplies out an expression for a vertex with `leg_count` legs. Summed indices get unique labels."""

    def __init__(self, leg_count: int) -> None:
        self._leg_count, self._serial_numbers = leg_count, itertools.count()
        # Without these caches, the time would grow exponentially with the nesting of powers and functions.
        self._is_scalar, self._get_tree = functools.cache(self._has_no_free_index), functools.cache(self._build_tree)

    def expand_terms(self, expression: Expression) -> list[_Term]:
        match expression:
            case Number(value):
                return [(_validate_coefficient(value), ())]
            case Call(function, _) if function in _INDEX_COUNTS:
                return [(factor, self._rename_summed(tensors)) for factor, tensors in self._expand_tensor(expression)]
            case Sum(operands) if _contains_tensor(expression):
                return [term for operand in operands for term in self.expand_terms(operand)]
            case Product(operands):
                return self._multiply_factors(operands)
            case Power(base, Number(2)) if not self._is_scalar(base):
                return self._multiply_factors([base, base])
        return [(1, (_Factor("function", value=self._get_tree(expression)),))]

    def _multiply_factors(self, operands: Sequence[Expression]) -> list[_Term]:
        terms: list[_Term] = [(1, ())]
        for operand in operands:
            operand_terms = self.expand_terms(operand)
            if len(terms) * len(operand_terms) > _MAX_MONOMIALS:
                raise InputError(f"it expands to more than {_MAX_MONOMIALS:,} terms")
            terms = [
                (_validate_coefficient(a * b), self._rename_summed(x + y)) for a, x in terms for b, y in operand_terms
            ]
        return terms

    def _create_label(self) -> Hashable:
        return "summed", next(self._serial_numbers)

    def _rename_summed(self, factors: tuple[_Factor, ...]) -> tuple[_Factor, ...]:
        lorentz_labels, spinor_labels = (
            {index: self._create_label() for index, count in counts.items() if count == 2 and type(index) is not tuple}
            for counts in _count_indices(factors)
        )
        if not lorentz_labels and not spinor_labels:
            return factors
        return tuple(
            factor._replace(
                lorentz_indices=tuple(lorentz_labels.get(index, index) for index in factor.lorentz_indices),
                spinor_indices=tuple(spinor_labels.get(index, index) for index in factor.spinor_indices),
            )
            for factor in factors
        )

    def _expand_tensor(self, call: Call) -> list[_Term]:
        name, (lorentz_count, spinor_count) = call.function, _INDEX_COUNTS[call.function]
        has_momentum = name in ("P", "PSlash")
        labels: list[Any] = [
            argument.name if isinstance(argument, Name) else argument.value
            for argument in call.arguments
            if isinstance(argument, Name | Number)
        ]
        count = lorentz_count + spinor_count + has_momentum
        if not len(labels) == len(call.arguments) == count:
            raise InputError(f"{name} takes {count} indices, not those of {format_expression(call)}")
        lorentz_indices, spinor_indices = tuple(labels[:lorentz_count]), tuple(labels[lorentz_count:][:spinor_count])
        if has_momentum:
            if labels[-1] not in range(1, self._leg_count + 1):
                raise InputError(f"{format_expression(call)} needs a leg from 1 to {self._leg_count}")
            index = lorentz_indices or (self._create_label(),)
            momentum = _Factor("vector", index, value=("momentum", int(labels[-1]) - 1))
            return [(-1, (momentum,) if name == "P" else (momentum, _Factor("Gamma", index, spinor_indices)))]
        if name == "Sigma":
            (row, column), inner = spinor_indices, self._create_label()
            return [
                (factor, (_Factor("Gamma", (a,), (row, inner)), _Factor("Gamma", (b,), (inner, column))))
                for factor, (a, b) in ((0.25j, lorentz_indices), (-0.25j, lorentz_indices[::-1]))
            ]
        if name == "TimeAxis":
            return [(1, (_Factor("vector", lorentz_indices, value=("basis", 0)),))]
        return [(1, (_Factor("Metric" if name == "IdentityL" else name, lorentz_indices, spinor_indices),))]

    def _has_no_free_index(self, expression: Expression) -> bool:
        return not any(
            1 in counts.values() for _, factors in self.expand_terms(expression) for counts in _count_indices(factors)
        )

    def _build_tree(self, expression: Expression) -> tuple[Any, ...]:
        """Return a function of the momenta as nested (operation, *operands).

        It is not multiplied out, since that would lose precision near a pole.
        """
        match expression:
            case Number(value):
                return "number", value
            case _ if not _contains_tensor(expression):
                return "parameter", format_expression(expression)
            case Sum(operands):
                return "sum", *map(self._get_tree, operands)
            case Power(base, exponent) if self._is_scalar(base):
                return "power", self._get_tree(base), self._get_tree(exponent)
            case Power(_, exponent) if exponent != Number(2):
                raise InputError(f"{format_expression(expression)} is a power of a tensor, which needs the exponent 2")
            case Call(function, arguments) if function not in _INDEX_COUNTS:
                if function not in FORM_FACTOR_FUNCTIONS or len(arguments) != 1:
                    supported_names = ", ".join(sorted(FORM_FACTOR_FUNCTIONS))
                    raise InputError(f"{function} is not supported as a function of momenta; use {supported_names}")
                return function, self._get_tree(arguments[0])
        products = []
        for coefficient, factors in self.expand_terms(expression):
            trace, atoms, matrices = _contract_lorentz_indices([f for f in factors if f.name != "function"])
            if matrices or any(slot[0] == "dummy" for atom in atoms for slot in atom.slots):
                raise InputError(f"{format_expression(expression)} must be a function of products of momenta")
            functions = [factor.value for factor in factors if factor.name == "function"]
            invariants = [(atom.kind, *atom.slots) for atom in atoms]
            products.append(("product", ("number", coefficient * trace), *functions, *invariants))
        return "sum", *products


def iterate_nodes(tree: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Yield every node of a form factor's `tree`, including the symbols."""
    yield tree
    for operand in tree[1:]:
        if isinstance(operand, tuple):
            yield from iterate_nodes(operand)


def _contract_lorentz_indices(factors: Sequence[_Factor]) -> tuple[int, list[Atom], list[_Factor]]:
    """Return the value of the metrics' traces, the atoms, and the spinor matrices with symbols for Lorentz indices."""
    for index, count in _count_indices(factors)[0].items():
        if count != 2:
            raise InputError(f"the Lorentz index {index} is neither summed nor that of a leg, or a term lacks it")
    trace, aliases = 1, dict[Hashable, Hashable]()

    def resolve_index(index: Hashable) -> Hashable:
        return resolve_index(aliases[index]) if index in aliases else index

    for factor in factors:
        if factor.name == "Metric":
            first, second = map(resolve_index, factor.lorentz_indices)
            if first == second:
                trace *= 4
            else:
                aliases[first] = second
    atoms, matrices, symbols = [], [], dict[Hashable, Symbol]()
    for factor in factors:
        if factor.name == "vector":
            if (index := resolve_index(factor.lorentz_indices[0])) in symbols:
                atoms.append(Atom("dot", (), (symbols[index], factor.value)))
            symbols[index] = factor.value
        elif factor.name == "function":
            vectors = tuple(sorted({node for node in iterate_nodes(factor.value) if node[0] in ("momentum", "basis")}))
            atoms.append(Atom("function", (repr((vectors, factor.value)),), vectors))
    for factor in factors:
        if factor.name == "Epsilon" or factor.spinor_indices:
            indices = map(resolve_index, factor.lorentz_indices)
            slots = tuple(symbols.setdefault(index, ("dummy", len(symbols))) for index in indices)
            if factor.spinor_indices:
                matrices.append(factor._replace(lorentz_indices=slots))
            else:
                atoms.append(Atom("epsilon", (), slots))
    return trace, atoms, matrices


def _find_chains(matrices: list[_Factor], fermion_legs: Sequence[int]) -> list[list[tuple[int, Atom, int]]]:
    """Return, for each row spinor, (factor, chain, half of the column spinor) for the halves that do not vanish."""
    chains, remaining, column_legs = [], list(matrices), list(fermion_legs[::2])
    for row_leg in fermion_legs[1::2]:
        index: Any = row_leg + 1
        # `factors` is indexed by the half to the right of the matrices so far. A C is moved to the right end.
        factors, slots, has_pending_c = [1, 1], list[Any](), False
        while matrix := next((matrix for matrix in remaining if index in matrix.spinor_indices), None):
            remaining.remove(matrix)
            is_transposed = matrix.spinor_indices[0] != index
            index = matrix.spinor_indices[not is_transposed]
            if matrix.name == "Gamma":
                if is_transposed != has_pending_c:
                    raise InputError(f"a Gamma in the chain of leg {row_leg + 1} is transposed, and needs C matrices")
                factors = [-factor if is_transposed else factor for factor in factors[::-1]]  # C γᵀ = −γ C
                slots += matrix.lorentz_indices
            elif matrix.name == "C":
                factors = [-factor if is_transposed != has_pending_c else factor for factor in factors]  # Cᵀ = C⁻¹ = −C
                has_pending_c = not has_pending_c
            else:
                factors = [a * b for a, b in zip(factors, _CHIRAL_EIGENVALUES[matrix.name])]
        if has_pending_c or index not in [leg + 1 for leg in column_legs]:
            raise InputError(f"the spinor matrices must join leg {row_leg + 1} to the first or third fermion")
        column_legs.remove(index - 1)
        chain = Atom("chain", (row_leg, int(index) - 1), tuple(slots))
        chains.append([(factor, chain, half) for half, factor in enumerate(factors) if factor])
    if remaining or column_legs:
        raise InputError("it has a closed trace of spinor matrices, or a spinor index that is not contracted")
    return chains
