import json
import subprocess
import sys

from kallen.jit.cache import get_cache_directory

PROGRAM = """
import sys, kallen
from kallen.jit import cpu_backend
cpu_backend.optimise_module = None
kallen.generate(sys.argv[2], events=9, seed=1, output=sys.argv[1])
assert len(kallen.read_events(sys.argv[1])) == 9 and "numba" not in sys.modules
"""


def test_compile_command_leaves_nothing_to_compile(tmp_path):
    (card := tmp_path / "card.toml").write_text('process = "u d~ > t b~ h"\nenergy = 2000\nphase_space = "recursive"')
    result = json.loads(subprocess.check_output([sys.executable, "-m", "kallen", "compile", card, "--json"]))
    assert result["kernels"] > 30 and result["cache_directory"] == str(get_cache_directory())
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path / "events.lhe", card], check=True)
