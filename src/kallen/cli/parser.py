"""The parser of the command line."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from kallen import __version__
from kallen.utils.errors import make_unknown_name_error


def _normalise_choice(text: str) -> str:
    return text.strip().lower()


def _validate_report_path(path: str) -> str:
    if path.lower().endswith((".pdf", ".png", ".svg")):
        raise argparse.ArgumentTypeError(
            f"a report is an HTML page, but '{path}' has the suffix of another format: use .html"
        )
    return path


_CARD_ONLY_KEYS = "cuts", "parameters", "flavours", "beams", "beam-energies", "groups", "mu-r", "mu-f", "phase-space"
_EVENT_FILE_HELP = "an LHE, LHEH5 or HepMC file"
_SUFFIX_HELP = "ends in .lhe, .lhe.gz, .h5, .hepmc or .hepmc.gz"
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "source": {
        "metavar": "CARD|PROCESS|RUN",
        "help": 'a TOML card, a process in quotes such as "p p > t t~ j", or a file from kallen train',
    },
    "sources merge": {"metavar": "FILES", "nargs": "+", "help": "files of runs that differ in their seed or shard"},
    "source convert": {"metavar": "INPUT", "help": _EVENT_FILE_HELP},
    "target": {"metavar": "OUTPUT", "nargs": "?", "help": "the same as --output"},
    "runs": {"nargs": "*", "metavar": "CARD|RUN", "help": "cards or trained files whose amplitudes to compile too"},
    "sources": {
        "metavar": "EVENTS",
        "nargs": "+",
        "help": "LHE, LHEH5 or HepMC files; runs of one process are averaged, and different processes are added",
    },
    "model": {"metavar": "MODEL", "help": "a file from kallen fit"},
    "file": {"metavar": "FILE", "help": _EVENT_FILE_HELP},
    "a": {"metavar": "A", "help": _EVENT_FILE_HELP},
    "b": {"metavar": "B", "help": "the file to compare it with"},
    "--events": {"default": 10_000, "metavar": "N", "help": "such as 1e6 or 100k (default: 10000)"},
    "--events train": {
        "default": 10**6,
        "metavar": "N",
        "help": "the total number of events planned, which sets the training budget (default: 1e6)",
    },
    "--output": {"default": "events.lhe.gz", "metavar": "FILE", "help": f"{_SUFFIX_HELP} (default: %(default)s)"},
    "--output convert": {"metavar": "FILE", "help": _SUFFIX_HELP},
    "--output train": {"default": "run.kallen", "metavar": "RUN", "help": "default: %(default)s"},
    "--output model": {"default": "model.kallen", "metavar": "MODEL", "help": "default: %(default)s"},
    "--report": {"type": _validate_report_path, "metavar": "FILE", "help": "write an HTML page"},
    "--resume": {"action": "store_true", "help": "continue an interrupted run, or validate and keep a finished output"},
    "--shard": {"metavar": "I/N", "help": "generate shard I of N; I may count from 0 or from 1"},
    "--unweighting": {
        "type": _normalise_choice,
        "choices": ("partial", "strict", "none"),
        "default": "partial",
        "help": "strict gives equal weights, and none weighted events (default: partial)",
    },
    "--no-resonances": {
        "action": "store_false",
        "dest": "resonances",
        "help": "omit intermediate resonances, as Sherpa requires",
    },
    "--workers": {"type": int, "metavar": "N", "help": "start N Dask workers on this machine"},
    "--scheduler": {"metavar": "ADDRESS", "help": "use the workers of this Dask scheduler"},
    "--param-card": {"metavar": "FILE", "help": "take the parameters from MadGraph's param_card.dat"},
    "--model": {
        "metavar": "MODEL",
        "help": "sm, loop_sm, heft, or a UFO directory, archive or name in KALLEN_MODEL_PATH; then -RESTRICTION",
    },
    "--model widths": {"default": "sm", "metavar": "MODEL", "help": "a built-in or UFO model (default: %(default)s)"},
    "particles": {"metavar": "PARTICLE", "nargs": "*", "help": "default: all massive particles with a width parameter"},
    "--output widths": {"metavar": "FILE", "help": "write a param card with the widths and decay tables"},
    "--madgraph": {"metavar": "DIRECTORY", "help": "take the matrix element from MadGraph's output standalone"},
    "--force": {"action": "store_true", "help": "replace outputs that exist"},
    "--variations": {"default": (), "metavar": "KINDS", "help": "extra event weights: scales, pdf or scales,pdf"},
    "--rtol": {"type": float, "default": 1e-3, "help": "the relative error to reach (default: 1e-3)"},
    "--energy": {"help": "the centre-of-mass energy in GeV, or such as 13.6 TeV; replaces the card's"},
    "--pdf": {
        "metavar": "SET",
        "help": "an LHAPDF set's name or directory, with an optional /MEMBER; replaces the card's",
    },
    "--scale": {"help": "a number of GeV, HT/2, H'T/2 or sqrt(s); replaces the card's"},
    "--weight": {"metavar": "NAME", "help": "a scale or PDF variation, as kallen inspect lists them"},
    "--average": {"action": "store_true", "help": "treat all files as runs of one process, without testing that"},
    "--epochs": {"type": float, "help": "the maximum number of training epochs (default: 40, or about five minutes)"},
    "--seed": {"type": int, "help": "default: a random one, which is reported"},
    "--threads": {"type": int, "help": "default: all cores"},
    "--sampler": {
        "type": _normalise_choice,
        "choices": ("auto", "grid", "neural", "vegas", "foam", "coupling", "maf"),
        "default": "auto",
        "help": "default: auto, which picks the fastest for the run",
    },
    "--device": {
        "type": _normalise_choice,
        "choices": ("cpu", "gpu"),
        "default": "cpu",
        "help": "gpu needs kallen[cuda]",
    },
    "--json": {"action": "store_true", "help": "print the result as one JSON object"},
}
"""Keywords of `add_argument`. A second word in a key distinguishes the variants of one argument."""
_RUN_ARGUMENTS = ["source", "--energy", "--pdf", "--scale", "--param-card", "--madgraph", "--seed", "--sampler"]
_RUN_ARGUMENTS += ["--model", "--threads", "--workers", "--scheduler", "--device"]
_COMMANDS = {
    "generate": (
        "write unweighted events",
        [
            "--events",
            "--output",
            "--report",
            "--force",
            "--resume",
            "--shard",
            "--unweighting",
            "--variations",
            *_RUN_ARGUMENTS,
        ],
    ),
    "train": (
        "train a sampler once, for many runs of generate",
        ["--events train", "--output train", "--force", "--resume", *_RUN_ARGUMENTS],
    ),
    "merge": ("concatenate the shards of a run", ["sources merge", "--output", "--force"]),
    "convert": (
        "write events in another format",
        ["source convert", "target", "--output convert", "--no-resonances", "--force"],
    ),
    "integrate": ("compute a cross section", ["--rtol", *_RUN_ARGUMENTS]),
    "widths": (
        "compute decay widths and branching fractions",
        ["particles", "--model widths", "--param-card", "--output widths", "--force"],
    ),
    "fit": (
        "learn a model from weighted events, and test it",
        ["sources", "--output model", "--report", "--force", "--weight", "--average", "--epochs", "--seed", "--device"],
    ),
    "sample": (
        "write events from a fitted model",
        ["model", "--events", "--output", "--force", "--seed", "--threads", "--device"],
    ),
    "compare": ("test whether two event files agree", ["a", "b", "--report", "--force", "--seed"]),
    "inspect": ("summarise an event file", ["file"]),
    "compile": ("fill the kernel cache for this processor, such as before a cluster's jobs start", ["runs"]),
}


class _ArgumentParser(argparse.ArgumentParser):
    """A parser that suggests the closest command for a misspelt one."""

    def error(self, message: str) -> NoReturn:
        if match := re.search(r"COMMAND: invalid choice: '([^']*)'", message):
            message = str(make_unknown_name_error("command", match[1], _COMMANDS))
        super().error(message)


def parse_arguments(tokens: Sequence[str]) -> dict[str, Any]:
    """Return the options in `tokens`, with the command's name under "command". Exit with code 2 on a usage error."""
    parser = _ArgumentParser(prog="kallen", description="Monte Carlo event generation that learns where to sample.")
    parser.add_argument("--version", action="version", version=f"kallen {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (description, arguments) in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=description, description=f"{description[0].upper()}{description[1:]}."
        )
        for argument in [*arguments, "--json"]:
            subparser.add_argument(argument.split()[0], **_ARGUMENTS[argument])
    options, unparsed_tokens = parser.parse_known_args(_normalise_tokens(tokens))
    if unparsed_tokens:
        subparsers.choices[options.command].error(
            _describe_unexpected_tokens(unparsed_tokens, _COMMANDS[options.command][1])
        )
    return vars(options)


def _describe_unexpected_tokens(tokens: list[str], arguments: list[str]) -> str:
    """Return the error message for the unparsed `tokens` of a command that accepts `arguments`."""
    valid_options = [argument.split()[0] for argument in [*arguments, "--json"] if argument[0] == "-"]
    name = next((token.partition("=")[0] for token in tokens if token.startswith("-")), None)
    if name is None:
        hint = "put a process in quotes, and a comma between variations" if "source" in arguments else "remove it"
        return f"unexpected '{' '.join(tokens)}': {hint}"
    if name[2:] in _CARD_ONLY_KEYS and "source" in arguments:
        key = name[2:].replace("-", "_")
        return f"unknown option '{name}'. Write {key} in a card, and pass the card instead of the process"
    return str(make_unknown_name_error("option", name, valid_options))


def _normalise_tokens(tokens: Sequence[str]) -> list[str]:
    """Lower-case option names, replace _ by - in them, and join a separate energy unit to its number."""
    normalised_tokens: list[str] = []
    for token in tokens:
        name, equals, value = token.partition("=")
        if token.lower() in ("mev", "gev", "tev") and normalised_tokens and normalised_tokens[-1][-1:].isdecimal():
            normalised_tokens[-1] += token
        else:
            normalised_tokens.append(
                name.lower().replace("_", "-") + equals + value if token.startswith("--") else token
            )
    return normalised_tokens
