"""Record MadGraph's matrix elements for random processes of a UFO model, for `validation.ufo_models` to compare.

python -m validation.ufo_references MG5 MODEL_DIRECTORY OUTPUT.json
"""

import argparse
import json
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.peers import FORTRAN_DRIVER, run_fortran_driver, run_madgraph
from kallen.models.loader import load_model
from kallen.models.model import Model, Vertex
from tests.flat import sample_flat_momenta

_POINT_COUNT = 3
_MAX_STANDARD_PDG = 25
_MAX_LIMITS = 5
"""An effective theory may have an order for each operator. Only the first orders are limited."""
_MASS_PRINTER = """\
      program print_masses
      implicit none
      include 'nexternal.inc'
      include 'coupl.inc'
      double precision pmass(nexternal), zero
      parameter (zero=0d0)
      call setpara('../../Cards/param_card.dat')
      include 'pmass.inc'
      open(11, file='masses.bin', access='stream', form='unformatted')
      write(11) pmass
      end
"""


def sample_process(model: Model, leg_count: int, rng: np.random.Generator) -> str:
    """Return a 2 → n process that has a random diagram with `leg_count` legs, with that diagram's orders as limits."""

    def sample_vertex(vertices: Sequence[Vertex]) -> Vertex:
        """Every combination of spins, colours and Majorana legs is equally likely, however many flavours it has."""
        kinds: dict[tuple[object, ...], list[Vertex]] = {}
        for vertex in vertices:
            particles = [model[pdg] for pdg in vertex.particles]
            kind = tuple((item.twice_spin, item.colour, item.is_self_conjugate) for item in particles)
            kinds.setdefault(kind, []).append(vertex)
        candidates = list(kinds.values())[rng.integers(len(kinds))]
        return candidates[rng.integers(len(candidates))]

    def is_new_physics(vertex: Vertex) -> bool:
        names = {name for name, power in zip(model.order_names, vertex.orders) if power}
        return bool(names - {"QCD", "QED"}) or any(abs(pdg) > _MAX_STANDARD_PDG for pdg in vertex.particles)

    new_vertices = list(filter(is_new_physics, model.vertices))
    while True:
        vertex = sample_vertex(new_vertices or model.vertices)
        legs, orders = list(vertex.particles), np.array(vertex.orders)
        while len(legs) < leg_count:
            partner = model[legs.pop(rng.integers(len(legs)))].antiparticle
            vertex = sample_vertex([vertex for vertex in model.vertices if partner in vertex.particles])
            legs += vertex.particles[: (index := vertex.particles.index(partner))] + vertex.particles[index + 1 :]
            orders += vertex.orders
        if len(legs) == leg_count and all(model[pdg].is_propagating for pdg in legs):
            rng.shuffle(legs)
            names = [model[pdg if leg < 2 else model[pdg].antiparticle].name for leg, pdg in enumerate(legs)]
            limits = [f"{name}<={power}" for name, power in zip(model.order_names, orders)][:_MAX_LIMITS]
            return " ".join([*names[:2], ">", *names[2:], *(limits if rng.random() < 0.7 else ())])


def _evaluate_subprocess(directory: Path, seed: int) -> dict[str, object]:
    """Compile the subprocess in `directory`, and return random momenta with their matrix elements, if it compiles."""
    code_directory = directory.parents[1]
    for name, source, libraries in (
        ("masses", _MASS_PRINTER, ["-lmodel"]),
        ("driver", FORTRAN_DRIVER, ["matrix.f", "-ldhelas", "-lmodel"]),
    ):
        (directory / f"{name}.f").write_text(source)
        flags = ["-w", "-ffixed-line-length-132", f"-I{code_directory}/Source/MODEL", f"-L{code_directory}/lib"]
        if subprocess.run(["gfortran", *flags, f"{name}.f", *libraries, "-o", name], cwd=directory).returncode:
            return {}
    subprocess.run(["./masses"], cwd=directory, check=True, capture_output=True)
    masses = np.abs(np.fromfile(directory / "masses.bin"))
    momenta = sample_flat_momenta(masses, 500 + 1.5 * masses.sum(), _POINT_COUNT, seed)
    return {"momenta": momenta.tolist(), "me2": run_fortran_driver(directory, momenta)[0].tolist()}


def record_references(
    executable: str, model_directory: Path, restriction: str | None, processes: Sequence[str]
) -> dict[str, object]:
    """Return the reference values of those `processes` for which MadGraph writes code."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        # MadGraph converts Python 2 files in place, and writes pickles.
        model_copy = shutil.copytree(model_directory, directory / model_directory.name)
        commands = [
            "set auto_convert_model True",
            "set zerowidth_tchannel False",
            f"import model {model_copy}" + (f"-{restriction}" if restriction else ""),
            *(f"add process {_add_process_number(text, number)}" for number, text in enumerate(processes, 1)),
            "output standalone code -f",
        ]
        output = run_madgraph(executable, directory, commands).output
        if failure := re.search(
            r'"add process .* @(\d+).*" with error', output + (directory / "errors.log").read_text()
        ):
            print(f"MadGraph refuses '{(refused := processes[int(failure[1]) - 1])}'")
            remaining = [text for text in processes if text != refused]
            return record_references(executable, model_directory, restriction, remaining)
        if not ((source_directory := directory / "code" / "Source") / "MODEL" / "makefile").is_file():
            raise RuntimeError(f"MadGraph wrote no code:\n{output[-2000:]}{(directory / 'errors.log').read_text()}")
        subprocess.run(["make", "-C", source_directory, "GLOBAL_FLAG=-O0"], check=True, stdout=subprocess.DEVNULL)
        param_card = (directory / "code" / "Cards" / "param_card.dat").read_text()
        entries = [
            {"process": text} | values
            for number, text in enumerate(processes, 1)
            for path in directory.glob(f"code/SubProcesses/P{number}_*/matrix.f")
            if (values := _evaluate_subprocess(path.parent, number))
        ]
    return {"model": model_directory.name, "restriction": restriction, "param_card": param_card, "processes": entries}


def _add_process_number(text: str, number: int) -> str:
    """MadGraph expects `@N` before the first decay."""
    return re.sub(r"(,|$)", rf" @{number}\1", text, count=1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m validation.ufo_references", description=__doc__)
    parser.add_argument("executable", help="MadGraph's mg5_aMC")
    parser.add_argument("model_directory", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--restriction")
    parser.add_argument("--count", type=int, default=12, help="number of random processes (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="selects the processes (default: %(default)s)")
    parser.add_argument("--process", action="append", default=[], help="a further process, without particle groups")
    options = parser.parse_args()
    model = load_model(str(options.model_directory) + (f"-{options.restriction}" if options.restriction else ""))
    rng = np.random.default_rng(options.seed)
    processes = options.process + [sample_process(model, 4 + index % 3, rng) for index in range(options.count)]
    references = record_references(options.executable, options.model_directory, options.restriction, processes)
    options.output.write_text(json.dumps(references))


if __name__ == "__main__":
    main()
