"""The chain of arXiv 2011.13445, section 4: LHE events, Pythia 8's shower, FastJet's kt jets, reconstructed tops.

    pip install --only-binary :all: pythia8mc fastjet
    python examples/showered_tops.py EVENTS.lhe.gz TOPS.npz [--mcatnlo]

Tops that the file leaves stable decay to b μ⁺ ν and b̄ e⁻ ν̄. A top is its lepton, its neutrino, and the jet that
contains its b quark. `python -m benchmarks.paper.tops` fits the result.
"""

import argparse
import os

import fastjet
import numpy as np
import pythia8mc

SETTINGS = [
    "Print:quiet = on",
    "Beams:frameType = 4",
    "Random:setSeed = on",
    "Random:seed = 1",
    "Check:epTolErr = 0.001",
    *(f"{key} = off" for key in ["PartonLevel:MPI", "HadronLevel:all", "BeamRemnants:primordialKT"]),
    *(f"{shower}Shower:QEDshowerBy{kind} = off" for shower in ["Time", "Space"] for kind in "QL"),
    *("6:onMode = off", "6:onIfAny = 5", "24:onMode = off", "24:onPosIfAny = 13", "24:onNegIfAny = 11"),
]
# MC@NLO events contain the subtraction terms of this shower, and are valid only with these settings.
MCATNLO_SETTINGS = [
    "Beams:setProductionScalesFromLHEF = on",
    *(
        f"{shower}Shower:{setting}"
        for shower in ["Time", "Space"]
        for setting in [
            "pTmaxMatch = 1",
            "pTmaxFudge = 1",
            "alphaSvalue = 0.118",
            "alphaSorder = 1",
            "alphaEMorder = 0",
        ]
    ),
    *(f"TimeShower:{setting}" for setting in ["globalRecoil = on", "globalRecoilMode = 2", "nMaxGlobalRecoil = 1"]),
    *(f"TimeShower:{setting}" for setting in ["nMaxGlobalBranch = 1", "nPartonsInBorn = 2", "limitPTmaxGlobal = on"]),
    *(f"TimeShower:{setting} = off" for setting in ["dampenBeamRecoil", "MEextended", "MEafterFirst"]),
    *("TimeShower:weightGluonToQuark = 1", "SpaceShower:rapidityOrder = off", "SpaceShower:MEcorrections = off"),
]
JET_DEFINITION = fastjet.JetDefinition(fastjet.kt_algorithm, 0.4)


def get_momentum(particle):
    """Return the four-momentum (E, px, py, pz) of a Pythia particle or a FastJet jet."""
    return np.array([particle.e(), particle.px(), particle.py(), particle.pz()])


def reconstruct_tops(event):
    """Return the momenta of the top and the antitop in `event`, or None if their b quarks are in the same jet."""
    partons = []
    for index in range(event.size()):
        if event[index].isFinal() and event[index].colType():
            partons.append(fastjet.PseudoJet(*np.roll(get_momentum(event[index]), -1)))
            partons[-1].set_user_index(index)
    sequence = fastjet.ClusterSequence(partons, JET_DEFINITION)
    jets = sequence.inclusive_jets()
    jet_index_by_parton = {
        parton.user_index(): jet_index for jet_index, jet in enumerate(jets) for parton in jet.constituents()
    }
    tops, used_jet_indices = [], set()
    for pdg in (6, -6):
        top = event[max(index for index in range(event.size()) if event[index].id() == pdg)]
        w, b = (
            next(
                event[daughter_index]
                for daughter_index in top.daughterList()
                if event[daughter_index].idAbs() == daughter_pdg
            )
            for daughter_pdg in (24, 5)
        )
        used_jet_indices.add(jet_index := jet_index_by_parton[b.iBotCopyId()])
        tops.append(get_momentum(jets[jet_index]) + get_momentum(event[w.iBotCopyId()]))
    return tops if len(used_jet_indices) == 2 else None


def shower_events(path, is_mcatnlo):
    """Shower the LHE file at `path`, and yield the weight, top momentum and antitop momentum of each event."""
    pythia = pythia8mc.Pythia("", False)
    for setting in SETTINGS + MCATNLO_SETTINGS * is_mcatnlo:
        pythia.readString(setting)
    pythia.settings.word("Beams:LHEF", os.fspath(path))
    if not pythia.init():
        raise SystemExit(f"Pythia cannot read {path}")
    while (has_event := pythia.next()) or not pythia.infoPython().atEndOfFile():
        if has_event and (tops := reconstruct_tops(pythia.event)):
            yield pythia.infoPython().weight(), *tops


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("events")
    parser.add_argument("tops")
    parser.add_argument("--mcatnlo", action="store_true", help="the events come from MadGraph5_aMC@NLO at NLO")
    arguments = parser.parse_args()
    weight, top, antitop = map(np.array, zip(*shower_events(arguments.events, arguments.mcatnlo)))
    np.savez(arguments.tops, weight=weight, top=top, antitop=antitop)
