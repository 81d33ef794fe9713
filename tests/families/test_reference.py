"""Real data whose optimum is known, from a request with no options of its own."""

import pytest

from tests import engine, reference


@pytest.mark.parametrize("case", reference.cases())
def test_a_default_request_reaches_the_best_known_optimum(case):
    fitted = engine.fit(reference.path(case["file"]), reference.model_of(case), **case["options"])
    assert "prior_used" not in fitted.warnings
    assert fitted.log_likelihood == pytest.approx(case["log_likelihood"], abs=0.05)
    assert fitted.result["n_parameters"] == case["n_parameters"]
    assert fitted.result["converged"]
    engine.assert_bound(fitted)
