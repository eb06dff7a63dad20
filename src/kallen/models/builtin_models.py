"""The models `sm`, `loop_sm` and `heft`, with the parameter names, values and restrictions of MadGraph's.

The Feynman rules are in unitary gauge for D = ∂ − i g A, and follow UFO's conventions: particles and momenta are
outgoing. The CKM matrix is Wolfenstein's to order λ³.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

from kallen.models.model import Model
from kallen.models.parameter_point import evaluate_couplings
from kallen.models.particle_table import conjugate_name
from kallen.models.restriction import RestrictedModel, restrict_model
from kallen.models.slha import EntryKey
from kallen.models.ufo_model import SourceText, UfoModel, UfoOrder, UfoParameter, UfoParticle, UfoTerm, UfoVertex
from kallen.utils.errors import make_unknown_name_error

BUILT_IN_NAMES = ("sm", "loop_sm", "heft")
_GLUON, _PHOTON, _Z, _W, _HIGGS, _PSEUDOSCALAR = 21, 22, 23, 24, 25, 9000006
_FERMIONS = dict(zip((1, 2, 3, 4, 5, 6, 11, 12, 13, 14, 15, 16), "d u s c b t e- ve mu- vm ta- vt".split()))  # noqa: SIM905
_INPUTS = {
    "sminputs": {1: ("aEWM1", 132.50698), 2: ("Gf", 1.16639e-5), 3: ("aS", 0.118)},
    "wolfenstein": {1: ("lamWS", 0.2253), 2: ("AWS", 0.808), 3: ("rhoWS", 0.132), 4: ("etaWS", 0.341)},
    "yukawa": {
        **{4: ("ymc", 1.27), 5: ("ymb", 4.2), 6: ("ymt", 164.5)},
        **{11: ("yme", 0.000511), 13: ("ymm", 0.10566), 15: ("ymtau", 1.777)},
    },
    "mass": {
        **{4: ("MC", 1.27), 5: ("MB", 4.7), 6: ("MT", 172.0), _Z: ("MZ", 91.188), _HIGGS: ("MH", 125.0)},
        **{11: ("Me", 0.000511), 13: ("MM", 0.10566), 15: ("MTA", 1.777)},
    },
    "decay": {
        **{6: ("WT", 1.50833649), 15: ("WTau", 2.27e-12)},
        **{_Z: ("WZ", 2.44140351), _W: ("WW", 2.04759951), _HIGGS: ("WH", 0.00638233934)},
    },
}
"""The name and the unrestricted value of each input, by block and index."""
_DERIVED = {
    "G": "2*sqrt(cmath.pi*aS)",
    "aEW": "1/aEWM1",
    "MW": "sqrt(MZ**2/2 + sqrt(MZ**4/4 - cmath.pi*aEW*MZ**2/(sqrt(2)*Gf)))",
    "ee": "2*sqrt(cmath.pi*aEW)",
    "sw2": "1 - MW**2/MZ**2",
    "sw": "sqrt(sw2)",
    "cw": "sqrt(1 - sw2)",
    "gw": "ee/sw",
    "vev": "2*MW/gw",
}
_CKM_ROWS = (
    ("1 - lamWS**2/2", "lamWS", "AWS*lamWS**3*(rhoWS - 1j*etaWS)"),
    ("-lamWS", "1 - lamWS**2/2", "AWS*lamWS**2"),
    ("AWS*lamWS**3*(1 - rhoWS - 1j*etaWS)", "-AWS*lamWS**2", "1"),
)
_LOOP_COUPLINGS = {
    "xt": "MH**2/MT**2",
    "xw": "MH**2/MW**2",
    "GH": "-G**2/(12*cmath.pi**2*vev)*(1 + 7*xt/120 + xt**2/168 + 13*xt**3/16800)",
    "Gphi": "-G**2/(8*cmath.pi**2*vev)*(1 + xt/12 + xt**2/90 + xt**3/560)",
    "AH": "47*ee**2/(72*cmath.pi**2*vev)*(1 - 14*xt/705 - 2*xt**2/987 + 33*xw/470 + 57*xw**2/6580"
    " + 87*xw**3/65800 + 41*xw**4/180950 + 5*xw**5/119756 + 213*xw**6/26346320)",
}
"""The top and W loops of the effective vertices, expanded in the Higgs mass to the orders of MadGraph's `heft`."""

_DEFAULT_RESTRICTION = {
    **dict.fromkeys(("lamWS", "AWS", "rhoWS", "etaWS", "MC", "ymc", "Me", "yme", "MM", "ymm", "WTau"), 0.0),
    **{"aEWM1": 132.507, "MT": 173.0, "ymt": 173.0, "ymb": 4.7, "WT": 1.4915, "WZ": 2.441404, "WW": 2.0476},
}
_HEFT_RESTRICTION = {"ymb": 4.2, "ymt": 164.5, "MP": 125.0001, "WH1": 0.00638233934}
_SM_NO_WIDTHS_VALUES = {"MH": 120.0, "ymb": 4.2, "ymt": 164.5}
"""MadGraph's `sm-no_widths` has these older values."""
_NO_B_MASS, _NO_TAU_MASS = {"MB": 0.0, "ymb": 0.0}, {"MTA": 0.0, "ymtau": 0.0}
_RESTRICTION_OPTIONS = {
    "default": {},
    "ckm": dict(_INPUTS["wolfenstein"].values()),
    "c_mass": {"MC": 1.55, "ymc": 1.55},
    "lepton_masses": {"Me": 0.000511, "yme": 0.000511, "MM": 0.10566, "ymm": 0.10566, "WTau": 2.27e-12},
    "no_b_mass": _NO_B_MASS,
    "no_tau_mass": _NO_TAU_MASS,
    "no_masses": _NO_B_MASS | _NO_TAU_MASS,
    "zeromass": _NO_B_MASS | _NO_TAU_MASS,
    "no_widths": {"WT": 0.0, "WZ": 0.0, "WW": 0.0, "WH": 0.0},
}
"""The changes to the default restriction. A restriction's name joins any of them with underscores."""
_OPTION_PATTERN = "|".join(_RESTRICTION_OPTIONS)

_LEFT, _RIGHT = "Gamma(3,2,-1)*ProjM(-1,1)", "Gamma(3,2,-1)*ProjP(-1,1)"
_THREE_VECTORS = " + ".join(
    f"Metric({a},{b})*P({c},{a}) - Metric({a},{b})*P({c},{b})" for a, b, c in ((1, 2, 3), (2, 3, 1), (3, 1, 2))
)
_FOUR_VECTORS = "2*Metric(1,2)*Metric(3,4) - Metric(1,3)*Metric(2,4) - Metric(1,4)*Metric(2,3)"
_FIELD_STRENGTHS = "P(1,2)*P(2,1) - P(-1,1)*P(-1,2)*Metric(1,2)"


def is_built_in(name: object) -> bool:
    return isinstance(name, str) and name.partition("-")[0] in BUILT_IN_NAMES


def create_default_source(zero_names: frozenset[str]) -> RestrictedModel:
    """Return `sm` with the Higgs-gluon vertices and a stable τ, and with the inputs `zero_names` fixed at zero."""
    model = _add_higgs_gluon_vertices(_create_standard_model())
    particles = [x._replace(width_name="ZERO") if x.width_name == "WTau" else x for x in model.particles]
    model = replace(model, particles=particles, orders=model.orders | dict.fromkeys(("HIG", "HIW"), UfoOrder(1)))
    return restrict_model(model, "sm", _create_card(model, _DEFAULT_RESTRICTION | dict.fromkeys(zero_names, 0.0)))


def apply_complex_masses(source: RestrictedModel, model: Model) -> Model:
    """Return the built-in `model` in the complex-mass scheme (Denner et al., hep-ph/9904472).

    So sw² = 1 − μW² / μZ², v = 2 μW sw / e, and a Yukawa mass has the phase of its pole. The loop couplings stay real.
    """
    values = dict(model.parameters)
    poles = {x.mass_name: x.complex_mass for x in model.particles.values() if x.mass_name and x.width}
    for pdg, (name, _) in _INPUTS["yukawa"].items():
        if model[pdg].width:
            values[name] *= model[pdg].complex_mass / model[pdg].mass
    values |= poles
    for name in _DERIVED:
        if name != "MW":
            values[name] = source.definitions[name][0].evaluate(values)
    return replace(model, couplings=tuple(evaluate_couplings(source, values)), complex_masses=True)


def _create_card(model: UfoModel, values: dict[str, float]) -> dict[EntryKey, float]:
    return {x.key: values.get(x.name, float(x.value.text)) for x in model.parameters if x.key}


def create_built_in_model(name: str, restriction: str | None) -> RestrictedModel:
    """Return the model `name` with `restriction`, such as "ckm_no_b_mass". "full" applies none."""
    model = _create_standard_model()
    if name == "heft":
        model = _add_effective_vertices(_add_higgs_gluon_vertices(model))
    elif name == "loop_sm":
        model.parameters.append(UfoParameter("MU_R", _create_text("91.188"), key=EntryKey("loop", (1,))))
    card = None
    if restriction != "full":
        values = _DEFAULT_RESTRICTION | (_HEFT_RESTRICTION if name == "heft" else {})
        values |= _combine_restriction_options(restriction or "default")
        if (name, restriction) == ("sm", "no_widths"):
            values |= _SM_NO_WIDTHS_VALUES
        card = _create_card(model, values)
    return restrict_model(model, f"{name}-{restriction}" if restriction else name, card)


def _combine_restriction_options(restriction: str) -> dict[str, float]:
    """Return the values of the options that `restriction` joins. A zero takes precedence."""
    if not re.fullmatch(f"({_OPTION_PATTERN})(_({_OPTION_PATTERN}))*", restriction):
        raise make_unknown_name_error("restriction", restriction, [*_RESTRICTION_OPTIONS, "ckm_no_b_mass", "full"])
    items = [
        item for option in re.findall(_OPTION_PATTERN, restriction) for item in _RESTRICTION_OPTIONS[option].items()
    ]
    return dict(sorted(items, key=lambda item: item[1] == 0))


def _create_text(text: str) -> SourceText:
    return SourceText(text, "the built-in model")


def _create_vertex(pdgs: tuple[int, ...], orders: dict[str, int], *terms: tuple[str, str, str]) -> UfoVertex:
    """Create a vertex from (coupling, colour structure, Lorentz structure) triples."""
    powers = tuple(sorted(item for item in orders.items() if item[1]))
    return UfoVertex(
        pdgs,
        tuple(UfoTerm(colour, _create_text(lorentz), _create_text(value), powers) for value, colour, lorentz in terms),
    )


def _compute_charge_in_thirds(pdg: int) -> int:
    """Return three times the electric charge of the fermion `pdg`."""
    return (-1 if pdg % 2 else 2) if pdg <= 6 else -3 * (pdg % 2)


def _create_standard_model() -> UfoModel:
    parameters = [
        UfoParameter(name, _create_text(repr(value)), key=EntryKey(block, (index,)))
        for block, inputs in _INPUTS.items()
        for index, (name, value) in inputs.items()
    ]
    parameters += [UfoParameter(name, _create_text(text)) for name, text in _DERIVED.items()]
    parameters += [
        UfoParameter(f"CKM{row + 1}x{column + 1}", _create_text(_CKM_ROWS[row][column]), is_real=False)
        for row, column in itertools.product(range(3), repeat=2)
    ]
    vertices = [*_create_fermion_vertices(), *_create_electroweak_vertices(), *_create_gluon_vertices()]
    return UfoModel(parameters, list(_create_particles()), vertices, {"QCD": UfoOrder(1), "QED": UfoOrder(2)})


def _create_particles() -> Iterator[UfoParticle]:
    def create_particle(pdg: int, name: str, twice_spin: int, colour: int, charge: float = 0.0) -> UfoParticle:
        mass, width = (_INPUTS[block].get(pdg, ("ZERO",))[0] for block in ("mass", "decay"))
        antiparticle_name = conjugate_name(name) if charge or twice_spin == 1 else name
        mass = "MW" if pdg == _W else mass
        return UfoParticle(pdg, name, antiparticle_name, twice_spin, colour, mass, width, {"electric charge": charge})

    for pdg, name in _FERMIONS.items():
        yield create_particle(pdg, name, 1, 3 if pdg <= 6 else 1, _compute_charge_in_thirds(pdg) / 3)
    yield from (create_particle(_GLUON, "g", 2, 8), create_particle(_PHOTON, "a", 2, 1), create_particle(_Z, "z", 2, 1))
    yield from (create_particle(_W, "w+", 2, 1, 1.0), create_particle(_HIGGS, "h", 0, 1))


def _create_fermion_vertices() -> Iterator[UfoVertex]:
    """Yield the couplings of each fermion to Z, photon, gluon, Higgs boson and W."""
    weak_orders = {"QED": 1}
    for pdg in _FERMIONS:
        colour = "Identity(1,2)" if pdg <= 6 else "1"
        charge, isospin = f"({_compute_charge_in_thirds(pdg)}/3)", -0.5 if pdg % 2 else 0.5
        z_left, z_right = f"1j*gw/cw*({isospin} - {charge}*sw2)", f"-1j*gw/cw*{charge}*sw2"
        yield _create_vertex((-pdg, pdg, _Z), weak_orders, (z_left, colour, _LEFT), (z_right, colour, _RIGHT))
        yield _create_vertex((-pdg, pdg, _PHOTON), weak_orders, (f"1j*ee*{charge}", colour, "Gamma(3,2,1)"))
        if pdg <= 6:
            yield _create_vertex((-pdg, pdg, _GLUON), {"QCD": 1}, ("1j*G", "T(3,2,1)", "Gamma(3,2,1)"))
        if pdg in _INPUTS["yukawa"]:
            yukawa = f"-1j*{_INPUTS['yukawa'][pdg][0]}/vev"
            yield _create_vertex((-pdg, pdg, _HIGGS), weak_orders, (yukawa, colour, "ProjM(2,1) + ProjP(2,1)"))
    doublets = [(up, down, f"CKM{up // 2}x{down // 2 + 1}", "Identity(1,2)") for up in (2, 4, 6) for down in (1, 3, 5)]
    for up, down, mixing, colour in [*doublets, *((pdg + 1, pdg, "1", "1") for pdg in (11, 13, 15))]:
        for pdgs, factor in (((-down, up, -_W), mixing), ((-up, down, _W), f"complexconjugate({mixing})")):
            yield _create_vertex(pdgs, weak_orders, (f"1j*gw/sqrt(2)*{factor}", colour, _LEFT))


def _create_electroweak_vertices() -> Iterator[UfoVertex]:
    """Yield the self-couplings of the electroweak gauge bosons and the Higgs boson."""
    couplings = {_PHOTON: "ee", _Z: "gw*cw"}
    for neutral, coupling in couplings.items():
        yield _create_vertex((-_W, _W, neutral), {"QED": 1}, (f"1j*{coupling}", "1", _THREE_VECTORS))
    for a, b in itertools.combinations_with_replacement(couplings, 2):
        yield _create_vertex((-_W, _W, a, b), {"QED": 2}, (f"-1j*{couplings[a]}*{couplings[b]}", "1", _FOUR_VECTORS))
    yield _create_vertex((-_W, -_W, _W, _W), {"QED": 2}, ("1j*gw**2", "1", _FOUR_VECTORS))
    for pair, coupling, structure in (
        ((-_W, _W), "2j*MW**2", "Metric(1,2)"),
        ((_Z, _Z), "2j*MZ**2", "Metric(1,2)"),
        ((_HIGGS, _HIGGS), "-3j*MH**2", "1"),
    ):
        for count in (1, 2):
            yield _create_vertex(pair + (_HIGGS,) * count, {"QED": count}, (f"{coupling}/vev**{count}", "1", structure))


def _create_gluon_vertices(higgs_count: int = 0) -> Iterator[UfoVertex]:
    """Yield the three- and four-gluon vertices of −¼ G², or with a `higgs_count` of 1 those of −¼ GH h G²."""
    factor, higgs_legs = "GH" if higgs_count else "1", (_HIGGS,) * higgs_count
    cubic_term = (f"-G*{factor}", "f(1,2,3)", _THREE_VECTORS)
    yield _create_vertex((_GLUON,) * 3 + higgs_legs, {"QCD": 1, "HIG": higgs_count}, cubic_term)
    quartic_terms = [
        (
            f"1j*G**2*{factor}",
            f"f(-1,1,{b})*f({c},{d},-1)",
            f"Metric(1,{d})*Metric({b},{c}) - Metric(1,{c})*Metric({b},{d})",
        )
        for b, c, d in ((2, 3, 4), (3, 2, 4), (4, 2, 3))
    ]
    yield _create_vertex((_GLUON,) * 4 + higgs_legs, {"QCD": 2, "HIG": higgs_count}, *quartic_terms)


def _add_higgs_gluon_vertices(model: UfoModel) -> UfoModel:
    """Add the loop couplings, and the vertices of −¼ GH h G²."""
    parameters = [UfoParameter(name, _create_text(text)) for name, text in _LOOP_COUPLINGS.items()]
    two_gluons = _create_vertex((_GLUON, _GLUON, _HIGGS), {"HIG": 1}, ("-1j*GH", "Identity(1,2)", _FIELD_STRENGTHS))
    vertices = [two_gluons, *model.vertices, *_create_gluon_vertices(higgs_count=1)]
    return replace(model, parameters=model.parameters + parameters, vertices=vertices)


def _add_effective_vertices(model: UfoModel) -> UfoModel:
    """Add the loop-induced coupling of h to photons, and a pseudoscalar h1 that couples to gluons."""
    dual_cubic = " + ".join(f"Epsilon(1,2,3,-1)*P(-1,{leg})" for leg in (1, 2, 3))
    dual_quadratic = "Epsilon(1,2,-1,-2)*P(-1,2)*P(-2,1)"
    vertices = [
        _create_vertex((_PHOTON, _PHOTON, _HIGGS), {"HIW": 1}, ("-1j*AH", "1", _FIELD_STRENGTHS)),
        _create_vertex((_GLUON, _GLUON, _PSEUDOSCALAR), {"HIG": 1}, ("1j*Gphi", "Identity(1,2)", dual_quadratic)),
        _create_vertex((_GLUON,) * 3 + (_PSEUDOSCALAR,), {"QCD": 1, "HIG": 1}, ("-G*Gphi", "f(1,2,3)", dual_cubic)),
    ]
    parameters = [
        UfoParameter("MP", _create_text("120"), key=EntryKey("mass", (_PSEUDOSCALAR,))),
        UfoParameter("WH1", _create_text("0.00575308848"), key=EntryKey("decay", (_PSEUDOSCALAR,))),
    ]
    pseudoscalar = UfoParticle(_PSEUDOSCALAR, "h1", "h1", 0, 1, "MP", "WH1", {"electric charge": 0.0})
    return replace(
        model,
        parameters=model.parameters + parameters,
        particles=[*model.particles, pseudoscalar],
        vertices=model.vertices + vertices,
        orders=model.orders | dict.fromkeys(("HIG", "HIW"), UfoOrder(hierarchy=2, expansion_order=1)),
    )
