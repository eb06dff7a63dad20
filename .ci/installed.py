"""Install Kallen with pip in a new environment for each Python version, and run its jobs outside the checkout."""

import argparse
import contextlib
import gzip
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UV = ROOT / ".bootstrap" / "bin" / "uv"
GENERATE_TOP_PAIRS = "kallen", "generate", "p p > t t~", "--energy", "13600", "--seed", "1", "--events", "2000"
TOP_PAIR_CROSS_SECTION_PB = 559
PROGRAM_BY_EXTRA = {
    "awkward": "import kallen; kallen.read_events('tops.lhe.gz').to_awkward()",
    "cuda": "import kallen; kallen.generate('e+ e- > t t~', energy=500, device='gpu')",
}
INTEGRAL_PROGRAM = "import kallen; print(kallen.integrate(lambda x: 4 * x.prod(axis=1), [(0, 1)] * 2, seed=1).value)"


def build_requirements(source: str) -> list[str]:
    """Return the arguments of `pip install` for `source`, after building the wheel if one is needed."""
    if source == "git":
        return [f"git+{ROOT.as_uri()}"]
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT], check=True)
    requirements = [str(path) for path in Path().glob("*.whl")]
    if source == "lowest":
        dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        requirements += [dependency.replace(">=", "==", 1) for dependency in dependencies]
    return requirements


def run_installed(program: str, *arguments: str, expected_exit_code: int = 0) -> str:
    """Run `program` from the new environment. Return its stdout, or its stderr if `expected_exit_code` is not 0."""
    environment = os.environ | {"PYTHONPATH": "", "KALLEN_CACHE_DIR": str(Path("cache").resolve())}
    process = subprocess.run([f"venv/bin/{program}", *arguments], env=environment, capture_output=True, text=True)
    failure_message = f"{program} {shlex.join(arguments)}: exit code {process.returncode}\n{process.stderr}"
    assert process.returncode == expected_exit_code and "Warning:" not in process.stderr, failure_message
    return process.stderr if expected_exit_code else process.stdout


def install_package(python: str, source: str) -> None:
    """Create `venv` in the working directory with the interpreter `python`, and install Kallen from `source`."""
    subprocess.run([UV, "venv", "--quiet", "--no-project", "--python", python, "venv"], check=True)
    run_installed("python", "-m", "ensurepip", "--default-pip")
    subprocess.run(["venv/bin/pip", "install", "--quiet", "--no-compile", *build_requirements(source)], check=True)


def count_lhe_events(path: str) -> int:
    """Return the number of events in the gzip-compressed LHE file at `path`."""
    return gzip.decompress(Path(path).read_bytes()).count(b"</event>")


def check_readme_example() -> None:
    """Run the README's first `kallen generate` command, and check the event count of its output file."""
    command = shlex.split(re.findall(r"^kallen generate .*", (ROOT / "README.md").read_text(), re.MULTILINE)[0])
    run_installed(*command)
    output_path, event_count = (command[command.index(option) + 1] for option in ("--output", "--events"))
    assert count_lhe_events(output_path) == float(event_count)


def check_top_pair_run(*options: str) -> None:
    """Generate top pairs with the command-line `options`, and check the cross section."""
    result = json.loads(run_installed(*GENERATE_TOP_PAIRS, "--json", *options))
    assert abs(result["cross_section_pb"] / TOP_PAIR_CROSS_SECTION_PB - 1) < 0.02, result


def check_optional_formats() -> None:
    """Check that LHEH5 and HepMC work on Python 3.14, and that later versions name the extra `formats`."""
    run_installed("kallen", "sample", "model.kallen", "--events", "100", "--output", "sample.hepmc")
    convert_command = "kallen", "convert", "tops.lhe.gz", "tops.h5"
    if run_installed("python", "--version").startswith("Python 3.14."):
        run_installed(*convert_command)
        for path, event_count in (("sample.hepmc", 100), ("tops.h5", 2000)):
            assert json.loads(run_installed("kallen", "inspect", path, "--json"))["events"] == event_count
    else:
        for command in (convert_command, ("kallen", "inspect", "sample.hepmc")):
            assert "[formats]" in run_installed(*command, expected_exit_code=2)


def check_other_jobs() -> None:
    """Run `generate`, `integrate` and `fit`, and check that each missing extra is named in its error message."""
    check_top_pair_run("--output", "tops.lhe.gz", "--report", "tops.html")
    check_top_pair_run("--output", "neural.lhe.gz", "--sampler", "neural")
    assert count_lhe_events("tops.lhe.gz") == 2000
    assert abs(float(run_installed("python", "-c", INTEGRAL_PROGRAM)) - 1) < 0.01
    run_installed("kallen", "fit", "tops.lhe.gz", "--epochs", "1", "--seed", "1", "--report", "fit.html")
    check_optional_formats()
    assert "[dask]" in run_installed(*GENERATE_TOP_PAIRS, "--workers", "2", expected_exit_code=2)
    for extra, program in PROGRAM_BY_EXTRA.items():
        assert f"[{extra}]" in run_installed("python", "-c", program, expected_exit_code=1).splitlines()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", help="Python versions, or absolute paths of interpreters")
    parser.add_argument(
        "--source",
        choices=("wheel", "git", "lowest"),
        default="wheel",
        help="git installs the last commit; lowest installs a wheel with each dependency at its lower bound",
    )
    parser.add_argument(
        "--jobs", choices=("all", "readme"), default="all", help="readme runs only the README's first example"
    )
    arguments = parser.parse_args()
    for python in arguments.pythons:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            install_package(python, arguments.source)
            check_readme_example()
            if arguments.jobs == "all":
                check_other_jobs()
            version = run_installed("python", "--version").strip()
            print(f"{version}, source={arguments.source}, jobs={arguments.jobs}: passed")


if __name__ == "__main__":
    main()
