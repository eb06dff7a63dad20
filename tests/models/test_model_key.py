"""The cache key of a model."""

import subprocess
import sys
from dataclasses import replace

import kallen


def test_model_key_depends_on_vertices_and_coupling_orders():
    model = kallen.Process("e+ e- > z h").model
    vertex, *other_vertices = model.vertices
    structures = tuple(term._replace(lorentz=f"2*({term.lorentz})") for term in vertex.structures)
    variants = [
        model,
        replace(model, vertices=tuple(other_vertices)),
        replace(model, vertices=(replace(vertex, structures=structures), *other_vertices)),
        replace(model, couplings=model.couplings[::-1]),
        replace(model, order_weights=(1, 1, 1, 1)),
    ]
    assert len({variant.key for variant in variants}) == len(variants)


def test_model_key_is_equal_in_another_process():
    code = "import kallen; print(kallen.Process('e+ e- > z h').model.key)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.strip() == kallen.Process("e+ e- > z h").model.key
