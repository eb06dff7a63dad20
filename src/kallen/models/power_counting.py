"""The mass dimension of a vertex's operator, which decides whether massless particles cause infrared divergences."""

from functools import cache

from kallen.models.expressions import Call, Expression, Number, Power, Product, Sum, parse_expression
from kallen.models.model import Model, Vertex


def is_renormalisable(model: Model, vertex: Vertex) -> bool:
    """Return whether some term of `vertex` has a mass dimension of at most 4."""
    field_dimension = sum(1.5 if model[pdg].is_fermion else 1 for pdg in vertex.particles)
    momentum_count = min((_count_momenta(parse_expression(term.lorentz)) for term in vertex.structures), default=0)
    return field_dimension + momentum_count <= 4


@cache
def _count_momenta(expression: Expression) -> float:
    """Return the lowest power of momenta in `expression`."""
    match expression:
        case Call("P" | "PSlash"):
            return 1
        case Sum(terms):
            return min(map(_count_momenta, terms))
        case Product(factors):
            return sum(map(_count_momenta, factors))
        case Power(base, Number(exponent)):
            return _count_momenta(base) * exponent.real
    return 0
