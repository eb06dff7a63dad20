"""Run MadGraph5_aMC@NLO and other commands, and measure their resource usage."""

import os
import re
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

_RUN_CARD_KEY_BY_CUT = {
    ("jet", "pt_min"): "ptj",
    ("jet", "eta_max"): "etaj",
    ("jet_jet", "dr_min"): "drjj",
    ("jet_jet", "mass_min"): "mmjj",
    ("lepton", "pt_min"): "ptl",
    ("lepton", "eta_max"): "etal",
    ("lepton_lepton", "mass_min"): "mmll",
    ("lepton_lepton", "mass_max"): "mmllmax",
}
FORTRAN_DRIVER = """\
      program driver
      implicit none
      include 'nexternal.inc'
      integer n, i
      double precision, allocatable :: p(:,:,:), squared(:)
      double precision start, finish
      call setpara('../../Cards/param_card.dat')
      read(*,*) n
      allocate(p(0:3,nexternal,n), squared(n))
      open(10, file='momenta.bin', access='stream', form='unformatted')
      read(10) p
c     The first calls determine which helicity amplitudes vanish.
      do i = 1, 30
        call smatrix(p(0,1,mod(i,n)+1), squared(1))
      end do
      call cpu_time(start)
      do i = 1, n
        call smatrix(p(0,1,i), squared(i))
      end do
      call cpu_time(finish)
      open(11, file='result.bin', access='stream', form='unformatted')
      write(11) finish - start, squared
      end
"""


class ResourceUsage(NamedTuple):
    """The resource usage and standard output of a command."""

    cpu_seconds: float
    wall_seconds: float
    peak_megabytes: float
    output: str


def measure_command(command, directory, environment=None):
    """Run `command` in `directory`. The CPU time is user plus system time, including child processes."""
    start = time.perf_counter()
    with (Path(directory) / "errors.log").open("w") as error_log:
        child = subprocess.Popen(
            list(map(str, command)),
            cwd=directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=error_log,
            text=True,
        )
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed:\n{(Path(directory) / 'errors.log').read_text()[-2000:]}")
    return ResourceUsage(usage.ru_utime + usage.ru_stime, time.perf_counter() - start, usage.ru_maxrss / 1024, output)


def run_madgraph(executable, directory, lines):
    """Run MadGraph on a script of `lines` in `directory`, and return its resource usage."""
    script = Path(directory) / "commands.mg5"
    script.write_text("\n".join(lines) + "\n")
    return measure_command([executable, script], directory)


class StandaloneMatrixElement:
    """MadGraph's Fortran SMATRIX for one process, built with -O3 -march=native -ffast-math."""

    def __init__(self, executable, directory, process, model="sm"):
        plugin = ["add model hgg_plugin"] if model == "sm" and "HIG" in process else []
        run_madgraph(
            executable,
            directory,
            [
                "set auto_convert_model True",
                f"import model {model}",
                *plugin,
                f"generate {process}",
                "output standalone code -f",
            ],
        )
        code_directory = Path(directory).resolve() / "code"
        (self._directory,) = code_directory.glob("SubProcesses/P*")
        (self._directory / "driver.f").write_text(FORTRAN_DRIVER)
        subprocess.run(["make", "-C", code_directory / "Source"], check=True, capture_output=True)
        flags = [
            "-O3",
            "-march=native",
            "-ffast-math",
            "-w",
            "-ffixed-line-length-132",
            f"-I{code_directory}/Source/MODEL",
        ]
        sources = ["driver.f", "matrix.f", *code_directory.glob("Source/DHELAS/*.f")]
        subprocess.run(
            ["gfortran", *flags, *sources, f"-L{code_directory}/lib", "-lmodel", "-o", "driver"],
            cwd=self._directory,
            check=True,
        )

    def __call__(self, momenta):
        """Return the matrix elements at `momenta`, and the CPU seconds per point."""
        return run_fortran_driver(self._directory, momenta)


def run_fortran_driver(directory, momenta):
    """Run the compiled `FORTRAN_DRIVER` in `directory`. Return the matrix elements and the CPU seconds per point."""
    momenta.tofile(directory / "momenta.bin")
    subprocess.run(["./driver"], input=str(len(momenta)), cwd=directory, check=True, capture_output=True, text=True)
    seconds, *values = np.fromfile(directory / "result.bin")
    return np.array(values), seconds / len(momenta)


def write_madevent(executable, directory, process):
    """Write the MadEvent code of `process` to `directory`/events."""
    run_madgraph(executable, directory, ["import model sm", f"generate {process}", "output madevent events -nojpeg -f"])


def launch_madevent(executable, directory, settings):
    """Run MadEvent with the run-card `settings`. Return its resource usage, and its cross section and error in pb."""
    options = [f"set run_card {key} {value}" for key, value in settings.items()]
    usage = run_madgraph(executable, directory, ["launch events", "done", "set no_parton_cut", *options, "done"])
    value, error = re.findall(r"Cross-section :\s*(\S+) \+- (\S+) pb", usage.output)[-1]
    return usage, float(value), float(error)


def build_lepton_settings(energy, event_count):
    """Return the run-card settings for lepton beams with the total `energy`, at a fixed scale."""
    beams = {"lpp1": 0, "lpp2": 0, "ebeam1": energy / 2, "ebeam2": energy / 2}
    scale = {"fixed_ren_scale": True, "fixed_fac_scale": True, "scale": 91.188}
    return {**beams, **scale, "nevents": event_count, "iseed": 1, "use_syst": False, "bwcutoff": 100000}


def build_proton_settings(energy, event_count):
    """Return the run-card settings for proton beams with the total `energy`, at a fixed scale."""
    scales = {"dsqrt_q2fact1": 91.188, "dsqrt_q2fact2": 91.188}
    return {
        **build_lepton_settings(energy, event_count),
        "lpp1": 1,
        "lpp2": 1,
        "pdlabel": "nn23lo1",
        "maxjetflavor": 4,
        **scales,
    }


def build_madgraph_settings(card, event_count):
    """Return the run-card settings equivalent to the Kallen `card`."""
    build_beam_settings = build_proton_settings if card["process"].startswith("p") else build_lepton_settings
    cuts = {
        _RUN_CARD_KEY_BY_CUT[name, key]: value for name, limits in card["cuts"].items() for key, value in limits.items()
    }
    return build_beam_settings(card["energy"], event_count) | cuts | {"cut_decays": True}
