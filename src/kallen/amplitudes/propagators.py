"""Propagators in unitary gauge, written as Lorentz structures from an input leg 1 to an output leg 2.

A propagator is i · numerator / denominator, and P(μ, 2) is the momentum q that it carries to its output.
"""

import functools
import math
from typing import NamedTuple

from kallen.models.expressions import Call, Expression, Name, Number, format_expression, parse_expression
from kallen.models.lorentz import Formula
from kallen.models.lorentz_algebra import build_blocks
from kallen.models.lorentz_monomials import map_calls
from kallen.models.model import Model, Particle
from kallen.utils.errors import InputError

_Numerator = tuple[tuple[complex, str], ...]
"""Σ coefficient · Lorentz structure."""

_MASSLESS_TENSOR = (
    "(Metric(1001,1002)*Metric(2001,2002) + Metric(1001,2002)*Metric(2001,1002)"
    " - Metric(1001,2001)*Metric(1002,2002))/2"
)
_MASSIVE_TENSOR = (
    f"{_MASSLESS_TENSOR} - _inverse_mass_squared/2*("
    "Metric(1001,1002)*P(2001,2)*P(2002,2) + Metric(2001,2002)*P(1001,2)*P(1002,2)"
    " + Metric(1001,2002)*P(2001,2)*P(1002,2) + Metric(2001,1002)*P(1001,2)*P(2002,2))"
    " + (Metric(1001,2001) + 2*_inverse_mass_squared*P(1001,2)*P(2001,2))"
    "*(Metric(1002,2002) + 2*_inverse_mass_squared*P(1002,2)*P(2002,2))/6"
)
_BOSON_NUMERATORS = {
    0: ("1", "1"),
    2: ("-Metric(1,2)", "-Metric(1,2) + _inverse_mass_squared*P(1,2)*P(2,2)"),
    4: (_MASSLESS_TENSOR, _MASSIVE_TENSOR),
}
"""By twice the spin: the numerator without and with a mass."""

_ENERGY, _VIRTUALITY = "(TimeAxis(-1)*P(-1,2))", "(P(-1,2)**2)"
_LENGTH_SQUARED = f"({_ENERGY}**2 - {_VIRTUALITY})"
_THREE_MOMENTUM = f"(P({{0}},2) - {_ENERGY}*TimeAxis({{0}}))"
_LONGITUDINAL_VECTOR = f"({_ENERGY}*P({{0}},2) - {_VIRTUALITY}*TimeAxis({{0}}))"
_VECTOR_PROJECTORS = (
    f"TimeAxis(1)*TimeAxis(2) - Metric(1,2)"
    f" - {_THREE_MOMENTUM.format(1)}*{_THREE_MOMENTUM.format(2)}/{_LENGTH_SQUARED}",
    f"{_LONGITUDINAL_VECTOR.format(1)}*{_LONGITUDINAL_VECTOR.format(2)}/({_LENGTH_SQUARED}*{_VIRTUALITY})",
    f"complex(0,1)*Epsilon(1,2,-2,-3)*TimeAxis(-2)*P(-3,2)/sqrt({_LENGTH_SQUARED})",
)
"""Σ ε ε* over the helicities ±1, for the helicity 0, and the difference between +1 and −1."""
_SPINOR_HELICITY = f"Gamma5(2,-2)*Gamma(-3,-2,-4)*TimeAxis(-3)*Gamma(-5,-4,-6)*{_THREE_MOMENTUM.format(-5)}"
"""−|q| Σ·q̂, from the output to the spinor index −6."""

_CUSTOM_INDICES = {1: {1: 2, 2: 1}, 4: {1: 1001, 51: 2001, 2: 1002, 52: 2002}}
"""By twice the spin: the index here for each index of a UFO propagator."""


class Propagator(NamedTuple):
    """The propagator of a line. It compares by value, so lines of different particles can share currents."""

    twice_spin: int
    numerator: _Numerator
    is_reversed: bool
    """Whether leg 1 is the output, as for an antifermion with a custom propagator."""
    parameters: tuple[tuple[str, complex], ...]
    """The values of the names in `numerator` that are not parameters of the model."""
    pole: tuple[float, ...]
    """m² and m Γ of the denominator q² − m² + i m Γ; empty if `numerator` includes the denominator."""
    excluded_range: tuple[float, ...]
    """The limits of q² between which the propagator is zero, if there are any."""

    @property
    def has_width(self) -> bool:
        return bool(self.pole and self.pole[1])


def create_propagator(
    model: Model,
    particle: Particle,
    is_stable: bool = False,
    helicities: tuple[int, ...] | None = None,
    excluded_width_count: float = 0.0,
) -> Propagator:
    """Return the propagator of `particle`, without its width if it `is_stable`.

    `helicities` restricts a decaying particle to those states, in the frame of the momenta. The propagator is zero
    where √q² is within `excluded_width_count` widths of the mass.
    """
    width, spin = 0.0 if is_stable else particle.width, particle.twice_spin
    window, excluded_range = excluded_width_count * particle.width, tuple[float, ...]()
    if window:
        excluded_range = max(particle.mass - window, 0.0) ** 2, (particle.mass + window) ** 2
    mass_sign = math.copysign(1, particle.signed_mass)
    mass, parameters = mass_sign * model.get_numerator_mass(particle), tuple[tuple[str, complex], ...]()
    if helicities is not None and set(helicities) != set(particle.helicities):
        numerator = _build_polarised_numerator(particle, helicities, mass_sign)
    elif particle.propagator:
        parameters = ("_mass", particle.signed_mass), ("_width", mass_sign * width)
        numerator = ((1.0, _convert_custom_propagator(*particle.propagator, spin)),)
        return Propagator(spin, numerator, particle.is_fermion and particle.pdg < 0, parameters, (), excluded_range)
    elif particle.is_fermion:
        numerator = ((1.0, "PSlash(2,1,2)"), (mass, "Identity(2,1)"))
    else:
        numerator = ((1.0, _BOSON_NUMERATORS[spin][bool(mass)]),)
        parameters = (("_inverse_mass_squared", mass**-2),) if mass else ()
    return Propagator(spin, numerator, False, parameters, (particle.mass**2, particle.mass * width), excluded_range)


@functools.lru_cache(1 << 10)
def expand_propagator(propagator: Propagator, half: int) -> tuple[tuple[int, Formula, complex], ...]:
    """Return (half of the result, formula, coefficient) for each term that acts on an amputated current's `half`.

    The terms include the factor i of the preceding vertex, so their sum is −numerator.
    """
    output_leg, terms = int(not propagator.is_reversed), dict[tuple[int, Formula], complex]()
    for coefficient, text in propagator.numerator:
        for factor, halves, _, formula in build_blocks(text, output_leg, (propagator.twice_spin,) * 2):
            if coefficient and halves[1 - output_leg] == half:
                # The instruction applies the left-handed block of C⁻¹, and the right-handed block is its negative.
                key = halves[output_leg], formula
                terms[key] = terms.get(key, 0.0) - (-1) ** sum(halves) * coefficient * factor
    return tuple((*key, coefficient) for key, coefficient in terms.items())


def _build_polarised_numerator(particle: Particle, helicities: tuple[int, ...], mass_sign: float) -> _Numerator:
    """Return Σ ε ε* or Σ u ū over `helicities`, for states with the mass √q². Both directions of q have this form."""
    if particle.twice_spin not in (1, 2) or particle.propagator:
        reason = "has a custom propagator" if particle.propagator else "does not have spin 1/2 or 1"
        raise InputError(f"the decaying particle {particle.name} {reason}, so its polarisation cannot be selected")
    average, asymmetry = sum(map(abs, helicities)) / 2, sum(helicities) / 2
    if not particle.is_fermion:
        return tuple(zip((average, float(0 in helicities), asymmetry), _VECTOR_PROJECTORS))
    spin_sum = f"(PSlash({{0}},1,2) + {mass_sign}*sqrt({_VIRTUALITY})*Identity({{0}},1))"
    return (
        (average, spin_sum.format(2)),
        (-asymmetry, f"{_SPINOR_HELICITY}*{spin_sum.format(-6)}/sqrt({_LENGTH_SQUARED})"),
    )


@functools.cache
def _convert_custom_propagator(numerator: str, denominator: str, twice_spin: int) -> str:
    """Return the Lorentz structure of a UFO propagator, in which `id` stands for the particle."""
    indices: dict[Expression, Expression] = {Name("id"): Number(2)}
    indices |= {Number(old): Number(new) for old, new in _CUSTOM_INDICES.get(twice_spin, {}).items()}

    def replace_call(call: Call) -> Expression:
        match call.function:
            case "Mass" | "Width":
                return Name(f"_{call.function.lower()}")
            case "OverMass2":
                return parse_expression("_mass**-2 if _mass else 0")
            case name if name[0].isupper():
                return Call(name, tuple(indices.get(argument, argument) for argument in call.arguments))
        return call

    return format_expression(map_calls(parse_expression(f"({numerator})/({denominator})"), replace_call))
