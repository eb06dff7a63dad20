"""Evaluation of a `Formula` on traced values: the choice of a contraction order, and the arithmetic of its atoms.

Operands have upper Lorentz indices. The result is the derivative by leg 0, so it has lower ones.
"""

import ast
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kallen.amplitudes.form_factors import evaluate_form_factor
from kallen.jit.complex_algebra import IMAGINARY, Complex
from kallen.jit.values import Operand
from kallen.kinematics.four_vectors import Vector, add, dot, minkowski_dot, scale_vector
from kallen.models.lorentz import Formula
from kallen.models.lorentz_monomials import Atom, Symbol, sort_atoms

_Term = tuple[complex, tuple[Atom, ...]]
_OPEN: Symbol = ("open",)
"""The slot by which an atom is differentiated."""
_PLACEHOLDER: Symbol = ("placeholder",)
_METRIC = (1, -1, -1, -1)


def evaluate_formula(
    formula: Formula,
    coupling: Operand,
    operands: Sequence[Vector],
    momenta: Sequence[Vector],
    parameters: Sequence[Operand],
) -> list[Operand]:
    """Return `coupling` · `formula`. `momenta` are those that the `operands` carry into the vertex."""
    twice_spins, halves, monomials = ast.literal_eval(formula.text)
    terms = [(coefficient, tuple(Atom(*atom) for atom in atoms)) for coefficient, atoms in monomials]
    terms = _merge_momenta(terms, len(twice_spins))
    for leg, twice_spin in enumerate(twice_spins):
        if leg and twice_spin == 4:
            # A tensor is the sum over μ of (unit vector μ) ⊗ (its row μ).
            rows = [{("tensor", leg, 0): ("basis", mu), ("tensor", leg, 1): ("row", leg, mu)} for mu in range(4)]
            terms = [(coefficient, _substitute(atoms, row)) for coefficient, atoms in terms for row in rows]
    open_slots: list[dict[Symbol, Symbol]] = [{("field", 0): _OPEN}]
    if twice_spins[0] == 4:
        open_slots = [{("tensor", 0, 0): ("basis", mu), ("tensor", 0, 1): _OPEN} for mu in range(4)]
    evaluator = _AtomEvaluator(halves, operands, momenta, dict(zip(formula.parameters, parameters)))
    result = []
    for replacements in open_slots:
        polynomials = defaultdict(list)
        for term_coefficient, term_atoms in terms:
            for coefficient, atoms in _eliminate_dummies(term_coefficient, _substitute(term_atoms, replacements)):
                open_atom = next(filter(_is_open, atoms))
                polynomials[open_atom].append((coefficient, tuple(atom for atom in atoms if atom != open_atom)))
        derivatives = [
            evaluator.differentiate_atom(open_atom, coupling * evaluator.evaluate_polynomial(polynomial))
            for open_atom, polynomial in polynomials.items()
        ]
        result += [sum(components) for components in zip(*derivatives)]
    return result


def raise_indices(components: Vector) -> list[Operand]:
    """Apply the metric to each Lorentz index of a current, or to a spinor the inverse of the left-handed block of C."""
    if len(components) == 2:
        return [components[1], -components[0]]
    return [x if _METRIC[k % 4] == _METRIC[k // 4] else -x for k, x in enumerate(components)]


def _is_open(atom: Atom) -> bool:
    return _OPEN in atom.slots or (atom.kind in ("chain", "scalar") and atom.header[0] == 0)


def _substitute(atoms: Iterable[Atom], replacements: Mapping[Symbol, Symbol]) -> tuple[Atom, ...]:
    return tuple(atom._replace(slots=tuple(replacements.get(slot, slot) for slot in atom.slots)) for atom in atoms)


def _merge_momenta(terms: Sequence[_Term], leg_count: int) -> list[_Term]:
    """Replace terms that differ in one momentum by a single term with ("momenta", *weights), their weighted sum."""
    unit_weights: dict[Symbol, Symbol] = {
        ("momentum", leg): ("momenta", *(float(k == leg) for k in range(leg_count))) for leg in range(leg_count)
    }
    terms = [(coefficient, _substitute(atoms, unit_weights)) for coefficient, atoms in terms]
    while True:
        groups: dict[_Term, dict[int, list[float]]] = defaultdict(dict)
        for index, (coefficient, atoms) in enumerate(terms):
            phase, weight = (
                (coefficient / coefficient.real, coefficient.real) if coefficient.real else (1j, coefficient.imag)
            )
            for sign, pattern, symbol in _iterate_momentum_slots(atoms):
                groups[phase, pattern][index] = [sign * weight * x for x in symbol[1:]]
        if not groups or len((largest := max(groups.items(), key=lambda group: len(group[1])))[1]) < 2:
            return terms
        (phase, pattern), weights_by_term = largest
        weights = [sum(column) for column in zip(*weights_by_term.values())]
        scale = next(filter(None, weights), 1.0)
        merged_atoms = _substitute(pattern, {_PLACEHOLDER: ("momenta", *(weight / scale for weight in weights))})
        terms = [term for index, term in enumerate(terms) if index not in weights_by_term]
        terms.append((phase * scale, merged_atoms))


def _iterate_momentum_slots(atoms: Sequence[Atom]) -> Iterator[tuple[int, tuple[Atom, ...], Symbol]]:
    """Yield (sign, sorted atoms with `_PLACEHOLDER`, momentum) for each momentum in which `atoms` are linear."""
    for index, atom in enumerate(atoms):
        for position, symbol in enumerate(atom.slots):
            if symbol[0] == "momenta" and atom.kind != "function":
                slots = (*atom.slots[:position], _PLACEHOLDER, *atom.slots[position + 1 :])
                yield *sort_atoms([*atoms[:index], atom._replace(slots=slots), *atoms[index + 1 :]]), symbol


def _eliminate_dummies(coefficient: complex, atoms: tuple[Atom, ...]) -> Iterator[_Term]:
    """Yield terms without summed indices. An atom with one becomes a vector; a cycle is summed over unit vectors."""
    dummies_by_atom = {atom: [slot for slot in atom.slots if slot[0] == "dummy"] for atom in atoms}
    for atom, dummies in dummies_by_atom.items():
        if len(dummies) == 1 and not _is_open(atom):
            other_atoms, (open_atom,) = list(atoms), _substitute([atom], {dummies[0]: _OPEN})
            other_atoms.remove(atom)
            yield from _eliminate_dummies(coefficient, _substitute(other_atoms, {dummies[0]: ("current", open_atom)}))
            return
    if dummy := next(itertools.chain.from_iterable(dummies_by_atom.values()), None):
        for mu, sign in enumerate(_METRIC):
            yield from _eliminate_dummies(sign * coefficient, _substitute(atoms, {dummy: ("basis", mu)}))
    else:
        yield coefficient, atoms


def _compute_cofactors(a: Vector, b: Vector, c: Vector) -> list[Operand]:
    """Return the derivative of the determinant with the rows (x, a, b, c) by x."""
    minors = {(i, j): b[i] * c[j] - b[j] * c[i] for i, j in itertools.combinations(range(4), 2)}
    return [
        (-1) ** mu * (a[i] * minors[j, k] - a[j] * minors[i, k] + a[k] * minors[i, j])
        for mu, (i, j, k) in enumerate(((1, 2, 3), (0, 2, 3), (0, 1, 3), (0, 1, 2)))
    ]


class _AtomEvaluator:
    """Evaluates atoms for one set of operands. Each vector, spinor and atom is computed once."""

    def __init__(
        self,
        halves: Sequence[int],
        operands: Sequence[Vector],
        momenta: Sequence[Vector],
        parameters: Mapping[str, Operand],
    ) -> None:
        self._halves, self._fields, self._momenta, self._parameters = halves, [(), *operands], momenta, parameters
        self._vectors: dict[Symbol, Vector] = {}
        self._spinors: dict[tuple[int, tuple[Symbol, ...]], Vector] = {}
        self._scalars: dict[Atom, Operand] = {}

    def evaluate_polynomial(self, terms: Sequence[_Term]) -> Operand:
        """Return the sum of `terms` by Horner's rule, always factoring out the atom that most terms contain."""
        counts = Counter(atom for _, atoms in terms for atom in dict.fromkeys(atoms))
        if not counts:
            total = sum(coefficient for coefficient, _ in terms)
            return Complex(total.real, total.imag) if total.imag else total.real
        common_atom, quotient, remainder = counts.most_common(1)[0][0], [], []
        for coefficient, atoms in terms:
            if common_atom in atoms:
                index = atoms.index(common_atom)
                quotient.append((coefficient, atoms[:index] + atoms[index + 1 :]))
            else:
                remainder.append((coefficient, atoms))
        product = self._evaluate_atom(common_atom) * self.evaluate_polynomial(quotient)
        return product + self.evaluate_polynomial(remainder)

    def differentiate_atom(self, atom: Atom, factor: Operand) -> Vector:
        """Return `factor` times the derivative of `atom` by its open slot, or else by its first leg."""
        if atom.kind == "scalar":
            return [factor]
        if _OPEN not in atom.slots:
            row_leg, column_leg = atom.header
            spinor = raise_indices(self._get_spinor(column_leg, atom.slots))
            return scale_vector(factor if self._halves[row_leg] else -factor, spinor)
        position = atom.slots.index(_OPEN)
        if atom.kind == "chain":
            return self._differentiate_chain(atom, position, factor)
        vectors = [self._get_vector(slot) for slot in atom.slots if slot != _OPEN]
        if atom.kind == "dot":
            return scale_vector(factor, raise_indices(vectors[0]))
        return scale_vector((-1) ** position * factor, _compute_cofactors(*vectors))

    def _differentiate_chain(self, atom: Atom, position: int, factor: Operand) -> Vector:
        """Use χᵀ C γ₁ … γₙ = (−1)ⁿ (γₙ … γ₁ χ)ᵀ C for the matrices before `position`."""
        row_leg, column_leg = atom.header
        # The sign from moving the matrices cancels that between the two blocks of C.
        row = raise_indices(self._get_spinor(row_leg, atom.slots[:position][::-1]))
        a, b = scale_vector(-factor if self._halves[row_leg] else factor, row)
        c, d = self._get_spinor(column_leg, atom.slots[position + 1 :])
        sign = (-1) ** (self._halves[column_leg] + len(atom.slots) - position - 1)
        return [a * c + b * d, *scale_vector(sign, [a * d + b * c, IMAGINARY * (b * c - a * d), a * c - b * d])]

    def _evaluate_atom(self, atom: Atom) -> Operand:
        if atom not in self._scalars:
            vectors = [self._get_vector(slot) for slot in atom.slots]
            match atom.kind:
                case "scalar":
                    value = self._fields[atom.header[0]][0]
                case "dot":
                    value = minkowski_dot(*vectors)
                case "epsilon":
                    value = dot(vectors[0], _compute_cofactors(*vectors[1:]))
                case "chain":
                    value = dot(self._fields[atom.header[0]], self.differentiate_atom(atom, 1))
                case _:
                    symbols, tree = ast.literal_eval(atom.header[0])
                    slots = dict(zip(symbols, atom.slots))
                    value = evaluate_form_factor(
                        tree,
                        self._parameters,
                        lambda kind, operands: self._evaluate_atom(Atom(kind, (), tuple(slots[x] for x in operands))),
                    )
            self._scalars[atom] = value
        return self._scalars[atom]

    def _get_vector(self, symbol: Symbol) -> Vector:
        if symbol not in self._vectors:
            vector: Vector
            match symbol:
                case "field", leg:
                    vector = self._fields[leg]
                case "row", leg, mu:
                    vector = self._fields[leg][4 * mu : 4 * mu + 4]
                case "basis", mu:
                    vector = [int(nu == mu) for nu in range(4)]
                case "current", atom:
                    vector = raise_indices(self.differentiate_atom(atom, 1))
                case _, open_weight, *weights:
                    vector = [0] * 4
                    for weight, momentum in zip(weights, self._momenta):
                        vector = add(vector, scale_vector(weight - open_weight, momentum))
            self._vectors[symbol] = vector
        return self._vectors[symbol]

    def _get_spinor(self, leg: int, slots: tuple[Symbol, ...]) -> Vector:
        """Return (γ·slots[0]) (γ·slots[1]) … ψ for the spinor ψ of `leg`. γ·v is v⁰ + v·σ on a left-handed half."""
        if not slots:
            return self._fields[leg]
        if (leg, slots) not in self._spinors:
            (a, b), (t, *spatial) = self._get_spinor(leg, slots[1:]), self._get_vector(slots[0])
            x, y, z = scale_vector((-1) ** (self._halves[leg] + len(slots) - 1), spatial)
            iy = IMAGINARY * y
            self._spinors[leg, slots] = [(t + z) * a + (x - iy) * b, (x + iy) * a + (t - z) * b]
        return self._spinors[leg, slots]
