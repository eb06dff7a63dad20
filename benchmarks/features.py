"""The jobs that `python -m benchmarks` times. Keep these inputs out of cards and tests, so that they stay untuned.

In a call or a command, {n} is the size of the job, and any other {name} is a file from INPUTS.
"""

from typing import NamedTuple

import numpy as np

from benchmarks.functions import IntegrandCase
from benchmarks.reading import READER_SETUP_CODE

CARD = """\
process = "p p > w+ z j"
energy = 27000
scale = 91.188
cuts.jet = { pt_min = 45, eta_max = 4.2 }
"""
SUBPROCESS = "d g > w- z u g"
_STREAMING_EVENT_COUNT = 30_000
"""Enough events to fill the buffers of readers and writers, so that any further memory use indicates growth."""


def _evaluate_bent_ridge(x):
    """Return a product of Cauchy densities, each centred by the previous coordinate and normalised on [0, 1]."""
    centres = 0.5 + 0.3 * np.sin(4 * np.column_stack([np.ones(len(x)), x[:, :-1]]))
    norms = np.arctan((1 - centres) / 0.15) + np.arctan(centres / 0.15)
    return (0.15 / (0.15**2 + np.square(x - centres)) / norms).prod(axis=1)


RIDGE = IntegrandCase("Bent ridge", 5, _evaluate_bent_ridge, 1.0)

_RIDGE_IMPORT = "from benchmarks.features import RIDGE; "
_INTEGRATE_CALL = "kallen.integrate(RIDGE.f, RIDGE.bounds, rtol={rtol}, seed=1)"
_RNG_SETUP = "import numpy as np; rng = np.random.default_rng(1); "
INPUTS = {
    "card": ("card.toml", "from benchmarks.features import CARD; open(path, 'w').write(CARD)"),
    "trained": ("run.kallen", "kallen.train('{card}', output=path, seed=1)"),
    "lhe": ("{n}.lhe.gz", "kallen.generate('{trained}', events={n}, output=path, seed=1)"),
    "other": ("{n}-other.lhe.gz", "kallen.generate('{trained}', events={n}, output=path, seed=2)"),
    "h5": ("{n}.h5", "kallen.convert('{lhe}', path)"),
    "hepmc": ("{n}.hepmc.gz", "kallen.convert('{lhe}', path)"),
    "first": ("{n}-0.lhe.gz", "kallen.generate('{trained}', events={n}, shard='0/2', output=path, seed=1)"),
    "second": ("{n}-1.lhe.gz", "kallen.generate('{trained}', events={n}, shard='1/2', output=path, seed=1)"),
    "model": (
        "model.kallen",
        "kallen.fit_events(kallen.generate('{trained}', events=5000, seed=1).events, seed=1).save(path)",
    ),
    "points": ("{n}-points.npy", _RNG_SETUP + "np.save(path, np.sin(rng.gamma(2, size=({n}, 3)).cumsum(axis=1) / 3))"),
    "weights": ("{n}-weights.npy", _RNG_SETUP + "np.save(path, rng.lognormal(size={n}) - 0.2)"),
    "momenta": (
        "{n}-momenta.npy",
        "import numpy as np; from tests.flat import sample_flat_momenta as flat_momenta; "
        f"np.save(path, flat_momenta(kallen.Process('{SUBPROCESS}').masses, 1700, {{n}}))",
    ),
}
"""For each input: its file name, and the code that writes it to `path`."""


class Feature(NamedTuple):
    """One benchmark job, as Python code (`call`) and as command-line arguments (`command`)."""

    size: int
    """The base size. For an integral it is 1 / rtol², which is proportional to the work of plain Monte Carlo."""
    call: str
    command: str = ""
    is_streaming: bool = False
    """Whether memory use must be independent of `size`."""
    peer: tuple[str, ...] = ()
    """(module, set-up code, call), or ("MadEvent",) or ("SMATRIX",). The call may set `seconds` to report its time."""


def _build_generate_feature(source, option="", keyword="", **fields):
    """Return the job that generates events from `source`, with a command-line `option` and its Python `keyword`."""
    call = f"kallen.generate('{source}', events={{n}}, output='out.lhe.gz', force=True, seed=1{keyword})"
    return Feature(10_000, call, f"generate {source} --events {{n}} --force --seed 1 {option}", True, **fields)


def _build_convert_feature(suffix):
    """Return the job that converts an LHE file to the format of `suffix`."""
    peer = "pylhe", "import pylhe", f"pylhe.LHEFile.fromfile('{{lhe}}').tofile('out.{suffix}')"
    call = f"kallen.convert('{{lhe}}', 'out.{suffix}', force=True)"
    return Feature(
        _STREAMING_EVENT_COUNT, call, f"convert {{lhe}} out.{suffix} --force", True, () if "hepmc" in suffix else peer
    )


def _build_inspect_feature(file, peer=()):
    """Return the job that streams the events of `file`."""
    call = f"sum(chunk.weights.sum() for chunk in kallen.read_events('{file}', chunk_size=4096))"
    return Feature(_STREAMING_EVENT_COUNT, call, f"inspect {file}", True, peer)


_PYLHE_SUM = "sum(event.eventinfo.weight for event in pylhe.LHEFile.fromfile('{lhe}').events)"
FEATURES = {
    "generate": _build_generate_feature("{card}", peer=("MadEvent",))._replace(
        is_streaming=False
    ),  # A larger job trains longer.
    "train": Feature(
        10**6,
        "kallen.train('{card}', events={n}, output='out.kallen', force=True, seed=1)",
        "train {card} --events {n} --output out.kallen --force --seed 1",
    ),
    "generate-trained": _build_generate_feature("{trained}"),
    "variations": _build_generate_feature("{trained}", "--variations scales", ", variations='scales'"),
    "workers": Feature(
        10_000,
        "from kallen.runtime.dask_executor import open_dask_client\nwith open_dask_client(1, None) as client: "
        + _build_generate_feature("{trained}", keyword=", client=client").call,
        _build_generate_feature("{trained}", "--workers 1").command,
        is_streaming=True,
    ),
    "report": Feature(
        10_000,
        "kallen.write_report(" + _build_generate_feature("{trained}").call + ", 'out.html')",
        _build_generate_feature("{trained}", "--report out.html").command,
    ),
    "cross-section": Feature(
        250_000, "kallen.cross_section('{card}', rtol={rtol}, seed=1)", "integrate {card} --rtol {rtol} --seed 1"
    ),
    "matrix-element": Feature(
        20_000,
        f"import numpy as np; kallen.Process('{SUBPROCESS}').matrix_element(np.load('{{momenta}}'))",
        peer=("SMATRIX",),
    ),
    "merge": Feature(
        _STREAMING_EVENT_COUNT,
        "kallen.merge(['{first}', '{second}'], 'out.lhe.gz', force=True)",
        "merge {first} {second} --force",
        is_streaming=True,
    ),
    **{f"convert-{suffix}": _build_convert_feature(suffix) for suffix in ("lhe", "lhe.gz", "h5", "hepmc.gz")},
    "inspect-lhe": _build_inspect_feature("{lhe}", ("pylhe", "import pylhe", _PYLHE_SUM)),
    "inspect-h5": _build_inspect_feature("{h5}"),
    "inspect-hepmc": _build_inspect_feature("{hepmc}")._replace(size=10_000),  # The HepMC reader is the slowest.
    "read": Feature(10_000, "kallen.read_events('{lhe}')", peer=("pylhe", READER_SETUP_CODE["pylhe"], "read('{lhe}')")),
    "integrate": Feature(
        10**6,
        _RIDGE_IMPORT + _INTEGRATE_CALL,
        peer=(
            "vegas",
            _RIDGE_IMPORT + "from benchmarks.integration import measure_vegas",
            "seconds = measure_vegas(RIDGE, {rtol})",
        ),
    ),
    "plot": Feature(10**6, f"{_RIDGE_IMPORT}kallen.plot({_INTEGRATE_CALL}).savefig('out.png')"),
    "fit": Feature(
        5000,
        "kallen.fit_events('{lhe}', seed=1).save('out.kallen')",
        "fit {lhe} --output out.kallen --force --seed 1",
    ),
    "fit-arrays": Feature(5000, "import numpy as np; kallen.fit(np.load('{points}'), seed=1).sample({n}, seed=1)"),
    "sample": Feature(
        50_000,
        "kallen.load('{model}').write('out.lhe.gz', {n}, seed=1, force=True)",
        "sample {model} --events {n} --force --seed 1",
        is_streaming=True,
    ),
    "compare": Feature(5000, "kallen.compare('{lhe}', '{other}', seed=1)", "compare {lhe} {other} --seed 1"),
    "unweight": Feature(
        10**6, "import numpy as np; w = np.load('{weights}'); kallen.unweight(w, seed=1); kallen.efficiency(w, 0.999)"
    ),
}
