import numpy as np
import pytest
from flat import sample_flat_momenta

import kallen


@pytest.mark.parametrize("text", ["u u~ > u u~", "u u~ > d d~ g"])
def test_squared_orders_give_square_and_interference_terms(text):
    def compute_matrix_element(constraints):
        return kallen.Process(f"{text} {constraints}").matrix_element(momenta)

    momenta = sample_flat_momenta(kallen.Process(text).masses, 300, 16)
    strong, weak, total = map(compute_matrix_element, ["QED==0", "QED==2", "QED<=2"])
    interference = compute_matrix_element("QED^2==2")
    assert np.abs(interference / total).max() > 1e-3
    assert (np.abs(strong + weak + interference - total) < 1e-12 * total).all()
    np.testing.assert_allclose(compute_matrix_element("QED^2<=2"), strong + interference, rtol=1e-12)
    np.testing.assert_allclose(compute_matrix_element("QED^2>0"), weak + interference, rtol=1e-10)
