"""Writes the parameter point of a model as an SLHA card, which MadGraph, Pythia and Kallen read."""

from collections import defaultdict
from collections.abc import Collection

from kallen.models.model import Model
from kallen.models.slha import EntryKey

_STANDARD_MODEL_PDGS = frozenset((*range(1, 7), *range(11, 17), *range(21, 26)))


def format_event_header_card(model: Model) -> str:
    """Return the content of an event file's `<slha>` element.

    A width of 0 would stop Pythia from decaying a top quark or a Higgs boson, so it is omitted for the Standard Model.
    """
    pdgs = _STANDARD_MODEL_PDGS & model.particles.keys()
    zero_widths = {EntryKey("decay", (pdg,)) for pdg in pdgs if not model[pdg].width}
    return (_format_quantum_numbers(model) + format_param_card(model, zero_widths)).strip()


def _format_quantum_numbers(model: Model) -> str:
    """Return a QNUMBERS block (arXiv 0712.3311) for each particle of `model` that the Standard Model lacks."""
    return "".join(
        f"BLOCK QNUMBERS {pdg} # {' '.join(dict.fromkeys((particle.name, model[particle.antiparticle].name)))}\n"
        f"  1 {round(3 * particle.electric_charge)} # 3 times the electric charge\n"
        f"  2 {particle.twice_spin + 1} # 2 S + 1\n"
        f"  3 {particle.colour} # colour representation\n"
        f"  4 {int(not particle.is_self_conjugate)} # 1 if the antiparticle is distinct\n"
        for pdg, particle in sorted(model.particles.items())
        if pdg > 0 and pdg not in _STANDARD_MODEL_PDGS
    )


def format_param_card(model: Model, omitted_keys: Collection[EntryKey] = ()) -> str:
    """Return every input block of `model`, the dependent masses, and each particle's width with its decay table."""
    entries = {key: (model.parameters[name], name) for name, key in model.input_keys.items()}
    for pdg, particle in model.particles.items():
        if pdg > 0 or particle.is_self_conjugate:
            entries.setdefault(EntryKey("mass", (abs(pdg),)), (particle.signed_mass, particle.name))
            entries.setdefault(EntryKey("decay", (abs(pdg),)), (particle.width, particle.name))
    lines_by_block = defaultdict(list)
    for (block, indices), (value, comment) in sorted(item for item in entries.items() if item[0] not in omitted_keys):
        line = f"{' '.join(f'{index:3}' for index in indices)} {value:.16e} # {comment}"
        lines_by_block[block].append(f"DECAY {line}" if block == "decay" else f"  {line}")
        if block == "decay":
            lines_by_block[block] += [
                f"    {mode.branching_fraction:.8e} {len(mode.pdgs)} {' '.join(map(str, mode.pdgs))}"
                for mode in model.decay_tables.get(indices[0], ())
            ]
    decay_lines = lines_by_block.pop("decay", [])
    block_lines = [line for block, lines in lines_by_block.items() for line in (f"BLOCK {block.upper()}", *lines)]
    return "\n".join([*block_lines, *decay_lines, ""])
