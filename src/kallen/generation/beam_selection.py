"""The beams that a card describes."""

from kallen.amplitudes.process import Process
from kallen.beams import lhapdf_reader, strong_coupling
from kallen.beams.beam import PROTON, BeamPair, FixedBeam, PdfMember, create_hadron_beams
from kallen.generation.card import Card
from kallen.utils.errors import InputError, make_unknown_name_error

_HADRONS = {"p": PROTON, "p~": -PROTON, "pbar": -PROTON}


def resolve_beams(card: Card) -> BeamPair:
    """Return the beams that follow from the card's process, `beams`, `pdf` and beam energies."""
    pdg, model = _identify_beam_particles(card, card.process), card.process.model
    for _, process in card.processes[1:]:
        if _identify_beam_particles(card, process) != pdg:
            raise InputError(
                f"the processes '{card.process.text}' and '{process.text}' have different beams: "
                "give them the same incoming particles, or set the key beams"
            )
    if abs(pdg[0]) != PROTON:
        first, second = (FixedBeam(pdg[side], model[pdg[side]].name, card.beam_energies[side]) for side in (0, 1))
        return BeamPair((first, second), strong_coupling.build_two_loop_coupling(card.process.parameters["aS"]))
    if card.has_explicit_alpha_s:
        raise InputError("with hadron beams αs comes from the PDF set: remove the parameter aS, or choose another pdf")
    pdf_member = PdfMember(*lhapdf_reader.find_pdf_set(card.pdf or lhapdf_reader.BUILT_IN_SET_NAME, card.pdf_directory))
    pdf_member.pdf.warn_if_truncated()
    return create_hadron_beams(pdg, card.beam_energies, pdf_member)


def _identify_beam_particles(card: Card, process: Process) -> tuple[int, int]:
    """Return the PDG ids of the two beams, from the incoming particles of `process` and the key `beams`."""
    if process.subprocesses[0].initial_count != 2:
        raise InputError(f"the process '{process.text}' is a decay: events need two beams, as in 'p p > ...'")
    if len((reaction := process.subprocesses[0].reaction).final) == 1 and reaction.helicities[2]:
        raise InputError(
            f"the polarised particle of '{process.text}' is at rest in the partonic centre-of-mass frame, where its "
            "helicity is undefined: remove the polarisation, or add a recoiling particle"
        )
    incoming = [{subprocess.particles[side] for subprocess in process.subprocesses} for side in (0, 1)]
    for particle in incoming[0] | incoming[1]:
        if particle.mass:
            hint = (
                "set flavours = 5"
                if abs(particle.pdg) == 5
                else "set its mass parameter to 0, or use protons, electrons, muons, neutrinos or photons"
            )
            raise InputError(f"the incoming '{particle.name}' is massive: {hint}")
    has_leptons = any(particle.is_fermion and particle.colour == 1 for side in incoming for particle in side)
    has_partons = any(particle.colour != 1 for side in incoming for particle in side)
    if has_leptons and (has_partons or card.pdf):
        raise InputError(
            "lepton-hadron beams are not supported: collide a lepton with a lepton or a photon, and remove the key pdf"
        )
    requested_names = (card.beams or "").lower().replace("pp", "p p").split()
    if has_partons or card.pdf or (not has_leptons and requested_names and requested_names[0] in _HADRONS):
        names = requested_names or ["p~" if name == "p~" else "p" for name in process.initial_names]
        if len(names) != 2 or not set(names) <= set(_HADRONS):
            raise make_unknown_name_error("beams", str(card.beams), ("p p", "p p~", "p~ p", "p~ p~"))
        return _HADRONS[names[0]], _HADRONS[names[1]]
    if any(len(side) > 1 for side in incoming):
        raise InputError(
            f"the process '{process.text}' has a multiparticle label as a lepton beam: use one particle, such as e+"
        )
    (first,), (second,) = incoming
    if requested_names and requested_names != [first.name, second.name]:
        raise InputError(
            f"beams = '{card.beams}' does not fit the process, which starts with {first.name} {second.name}: "
            "remove the key beams"
        )
    return first.pdg, second.pdg
