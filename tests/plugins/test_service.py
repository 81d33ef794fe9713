"""Plug-ins in a running service, and where their package is missing."""

import numpy as np
import pytest
from scipy.stats import vonmises

import emserve
from emserve.distributions import registry
from tests.dashboard.samples import page_text, plots

ANGLES = {"x": np.random.default_rng(0).vonmises(np.arange(200) % 2 * 2.5, 6)}


def model(kind):
    return {"family": "latent_class", "distributions": kind, "n_components": 2}


def test_a_plug_in_works_in_the_service_and_fails_only_its_own_fit(
    make_stack, installed, tmp_path, monkeypatch
):
    stack = make_stack()
    without = dict(stack.env)
    stack.env["PYTHONPATH"] = str(installed)
    client = emserve.Client(stack.start().url)
    for kind, cause in (("raises", "ZeroDivisionError: no luck"), ("never_finite", "no finite log-density")):
        with pytest.raises(emserve.FitFailed, match=f"'{kind}'.*{cause}"):
            client.fit(ANGLES, model(kind))

    fit = client.fit(ANGLES, model("von_mises"), {"n_starts": 4})
    assert sorted(fit.parameters["distributions"]["x"]["direction"]) == pytest.approx([0, 2.5], abs=0.15)
    assert stack.http.get(f"/fits/{fit.id}").is_success
    assert 'value="geometric"' in page_text(stack, "/fits/new", like=fit.id)
    curve, fitted = plots(page_text(stack, f"/fits/{fit.id}/picture"))[0]["data"][1], fit.parameters
    direction, concentration = (
        fitted["distributions"]["x"][name][0] for name in ("direction", "concentration")
    )
    assert curve["y"] == pytest.approx(
        fitted["weights"][0] * vonmises.pdf(curve["x"], concentration, direction)
    )
    export = fit.export(tmp_path / "model.json")
    monkeypatch.setattr(registry, "_plugins", {})
    with pytest.raises(emserve.InvalidRequest, match="package 'emserve-von-mises'"):
        emserve.load(export)
    monkeypatch.syspath_prepend(installed)
    assert emserve.load(export).predict(ANGLES)["log_density"].sum() == pytest.approx(
        fit.result["log_likelihood"]
    )

    stack.kill(stack.workers[0])
    stack.env = without
    stack.start_worker()
    with pytest.raises(emserve.FitFailed, match="package 'emserve-von-mises'"):
        client.fit(ANGLES, model("von_mises"))
