import json

import numpy as np
import pytest
from reference import ROOT

import kallen
from kallen.models.loader import load_model

REFERENCES = json.loads((ROOT / "tests" / "data" / "built_in_models.json").read_text())
"""Matrix elements of MadGraph 3.5.7. Those of heft are for zero widths."""


@pytest.mark.parametrize("text", REFERENCES)
def test_built_in_model_agrees_with_madgraph(text):
    reference = REFERENCES[text]
    parameters = dict.fromkeys(("WH", "WH1"), 0) if reference["model"] == "heft" else {}
    process = kallen.Process(text, parameters, model=reference["model"])
    np.testing.assert_allclose(process.matrix_element([reference["momenta"]]), reference["me2"], rtol=1e-9)


def test_restriction_options_combine():
    model = load_model("loop_sm-ckm_no_b_mass_lepton_masses")
    assert (model[5].mass, model[4].mass, model[13].mass) == (0, 0, 0.10566) and 5 in model.groups["p"]
    vertices = {frozenset(vertex.particles) for vertex in model.vertices}
    assert {2, -5, -24} in vertices and {13, -13, 25} in vertices and {5, -5, 25} not in vertices


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"model": "sm-no_bmass"}, "Did you mean 'no_b_mass'"),
        ({"model": "hefft"}, "Did you mean 'heft'"),
        ({"model": "sm", "flavours": 5}, "no_b_mass"),
        ({"model": "sm", "parameters": {"MC": 1.3}}, "MC = 1.3 .* fixes it at 0"),
        ({"model": 3}, "model must be a name or a path"),
    ],
)
def test_process_refuses_invalid_model_keywords(keywords, message):
    with pytest.raises(kallen.InputError, match=message):
        kallen.Process("u u~ > d d~", **keywords)
