"""The current file format: state values, type tags and validation messages."""

import json
import subprocess
import sys

import numpy as np
import pytest
from reference import ROOT

import kallen
from kallen.samplers.base import SamplingSpace
from kallen.samplers.grid import GridSampler
from kallen.serialization.archive import save_object
from kallen.serialization.registry import MODULE_BY_TAG

SPACE_STATE = {"axis_count": 2, "channel_count": 1, "option_counts": []}


def write_description(path, content):
    description = json.dumps({"format": 3, "content": content}).encode()
    np.savez(path, description=np.frombuffer(description, np.uint8))
    return path


def test_state_values_survive_round_trip(tmp_path):
    save_object(
        [None, np.int64(3), {"array": "text", "nested": {"values": np.arange(3, dtype="i2")}}], tmp_path / "state"
    )
    nothing, count, mapping = kallen.load(tmp_path / "state")
    assert (nothing, count, mapping["array"]) == (None, 3, "text")
    np.testing.assert_array_equal(mapping["nested"]["values"], np.arange(3, dtype="i2"), strict=True)


def test_saved_grid_has_fixed_tags_and_keys(tmp_path):
    GridSampler.create_uniform(SamplingSpace(2)).save(tmp_path / "grid")
    with np.load(tmp_path / "grid") as archive:
        content = json.loads(archive["description"].tobytes())["content"]
    assert content["type"] == "grid_sampler"
    assert content["state"].keys() == {"space", "knots", "channel_probabilities", "discrete_probabilities"}
    assert content["state"]["space"] == {"type": "sampling_space", "state": SPACE_STATE}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (SPACE_STATE | {"axis_count": True}, "axis_count: Expected `int`, got `bool`"),
        (SPACE_STATE | {"axis_count": 2**64}, "axis_count .* exceeds 64 bits"),
        (SPACE_STATE | {"option_counts": [[17]]}, "option_counts contains 17, outside the range 1 to 16"),
        (SPACE_STATE | {"colour": 1}, "unknown keys .*colour"),
        ({"axis_count": 2}, "'channel_count' is missing"),
    ],
)
def test_load_error_names_tag_and_key(tmp_path, state, message):
    with pytest.raises(kallen.InputError, match=f"damaged.*sampling_space: .*{message}"):
        kallen.load(write_description(tmp_path / "invalid.npz", {"type": "sampling_space", "state": state}))


def test_load_imports_only_modules_of_saved_tags():
    program = "import kallen, sys; kallen.load(sys.argv[1]); print(*sys.modules)"
    path = ROOT / "tests" / "data" / "format-2" / "vegas.kallen"
    modules = set(subprocess.check_output([sys.executable, "-c", program, path], text=True).split())
    assert MODULE_BY_TAG["vegas_sampler"] in modules
    assert not modules & {"jax", *(MODULE_BY_TAG[tag] for tag in ("trained_run", "event_model", "events"))}
