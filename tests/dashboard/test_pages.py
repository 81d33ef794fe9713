"""What the pages hold, read without a browser."""

import html
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sqlalchemy import update

from emserve.families.registry import FAMILIES
from emserve.limits import Limits
from emserve.store.queries import Project
from emserve.store.schema import fits
from emserve_service.backend import Backend, Caller
from emserve_service.dashboard.figures import scatter
from emserve_service.dashboard.figures.loading import load_context
from emserve_service.dashboard.form.values import key_of
from tests.dashboard import samples
from tests.dashboard.samples import FAITHFUL, as_csv, command, named, page_text, plots, request_on
from tests.servers import wait_until

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def stack(embedded_service):
    return embedded_service


@pytest.fixture(scope="module")
def marked_up(stack):
    return stack.upload(samples.marked_up_table())


def context_of(stack, fit, candidate=None):
    caller = Caller(Backend(stack.settings, Limits()), Project(stack.engine, "default"), "")
    return load_context(caller, caller.project.fit(fit["id"]), candidate, None, {})


def test_the_elbo_chart_is_the_stored_trace(service):
    fit = service.fit(
        request_on(service.upload(FAITHFUL), {"n_starts": 3, "tol": 0, "max_iter": 20}, n_components=3)
    )
    trace = service.items(f"/v1/fits/{fit['id']}/iterations")
    elbo_chart, gains = plots(page_text(service, f"/fits/{fit['id']}"))
    assert named(elbo_chart, "ELBO")["y"] == pytest.approx([row["elbo"] for row in trace], rel=1e-13)
    assert named(elbo_chart, "ℓ")["y"][1:] == [row["log_likelihood"] for row in trace]
    accelerated = [row["iteration"] for row in trace if row["step"] == "accelerated"]
    assert named(elbo_chart, "Accelerated step: ℓ")["x"] == accelerated
    assert named(gains, "KL gap")["y"][:3] == pytest.approx([row["kl"] for row in trace[:3]])
    others = {run["run"] for run in service.items(f"/v1/fits/{fit['id']}/runs")} - {trace[0]["run"]}
    assert others and all(named(elbo_chart, f"Run {run}: ℓ") for run in others)
    assert "<polyline" in page_text(service, "/", dataset_id=fit["dataset_id"])


def test_under_a_prior_the_trace_is_of_the_bound_that_was_checked(stack, faithful):
    fit = stack.fit(request_on(faithful, n_components=3, prior="conjugate"))
    trace = stack.items(f"/v1/fits/{fit['id']}/iterations")
    chart, _ = plots(page_text(stack, f"/fits/{fit['id']}"))
    objective, elbo = (np.array(named(chart, name)["y"]) for name in ("ℓ + p", "ELBO + p"))
    assert objective[1:] == pytest.approx([row["log_likelihood"] + row["log_prior"] for row in trace])
    assert (objective[:-1] <= elbo + 1e-8).all() and (elbo <= objective[1:]).all()


def test_long_traces_and_large_tables_are_thinned(stack, faithful):
    fit = stack.fit(request_on(faithful, {"n_starts": 1, "tol": 0, "max_iter": 600}, n_components=2))
    text = page_text(stack, f"/fits/{fit['id']}")
    drawn = named(plots(text)[0], "ELBO")["x"]
    assert drawn[:5] == [1, 2, 3, 4, 5] and drawn[-1] == 600 and len(drawn) <= 160
    assert "Did not converge" in text and "Raise “Most iterations”" in text

    rng = np.random.default_rng(0)
    large = stack.upload(as_csv({"x": np.sort(rng.normal(size=30_000)), "y": rng.normal(size=30_000)}))
    fit = stack.fit(request_on(large, n_components=1))
    points = named(plots(page_text(stack, f"/fits/{fit['id']}/picture"))[0], "Component 0")["x"]
    assert len(points) == 1000 and abs(np.mean(points)) < 0.15


@pytest.mark.parametrize("df", [None, 3.0])
def test_an_ellipse_holds_its_share(df):
    mean, covariance = np.array([1.0, 500.0]), np.array([[0.5, -30.0], [-30.0, 4000.0]])
    offsets = scatter.ellipse(mean, covariance, 0.95, df).T - mean
    squares = (offsets @ np.linalg.inv(covariance) * offsets).sum(axis=1)
    assert squares == pytest.approx(stats.chi2.ppf(0.95, 2) if df is None else 2 * stats.f.ppf(0.95, 2, df))


@pytest.mark.parametrize(
    "model",
    [
        {"transforms": {"x": "log"}},
        {"family": "student_t_mixture"},
        *(
            {"family": "latent_class", "distributions": kind}
            for kind in ("poisson", "gamma", "lognormal", "exponential")
        ),
    ],
    ids=str,
)
def test_one_column_is_drawn_under_the_density_that_predictions_give(stack, model):
    dataset = stack.upload(as_csv({"x": 1 + np.random.default_rng(0).poisson(np.repeat([4, 30], 60))}))
    fit = stack.fit(request_on(dataset, n_components=2, **model))
    (figure,) = plots(page_text(stack, f"/fits/{fit['id']}/picture"))
    bars, *_, mixture = figure["data"]
    assert np.dot(bars["y"], bars["width"]) == pytest.approx(1, abs=0.07)
    x, density = np.array(mixture["x"][1:]), np.array(mixture["y"][1:])
    if figure["layout"]["xaxis"]["title"]["text"] == "log(x)":
        x, density = np.exp(x), density / np.exp(x)
    reply = stack.http.post(f"/v1/fits/{fit['id']}/predict", json={"data": {"rows": x[:, None].tolist()}})
    assert np.log(density) == pytest.approx(reply.json()["log_density"])


def test_each_components_curve_is_its_weighted_marginal(stack, faithful):
    fit = stack.fit(request_on(faithful, family="student_t_mixture", n_components=2))
    parameters = fit["result"]["parameters"]
    (plot,) = plots(page_text(stack, f"/fits/{fit['id']}/picture", x=1, y=1))
    for k, weight in enumerate(parameters["weights"]):
        curve, scale = named(plot, f"Component {k}"), parameters["scales"][k][1][1] ** 0.5
        density = stats.t.pdf(
            curve["x"], parameters["degrees_of_freedom"][k], parameters["means"][k][1], scale
        )
        assert curve["y"] == pytest.approx(weight * density)


def test_the_time_left_is_shown_where_there_is_one(stack, faithful):
    queued = stack.submit(request_on(faithful, samples.ENDLESS, n_components=3))
    stack.http.post(f"/v1/fits/{queued}/cancel")
    progress = stack.wait(queued)["progress"] | {"seconds_remaining": 125}
    with stack.engine.begin() as connection:
        connection.execute(
            update(fits).where(fits.c.id == queued).values(status="running", progress=progress)
        )
    pages = [page_text(stack, path) for path in ("/", f"/fits/{queued}")]
    with stack.engine.begin() as connection:
        connection.execute(update(fits).where(fits.c.id == queued).values(status="cancelled"))
    assert all("About 2 min 5 s left" in text for text in pages)


def test_states_bands_and_lines_agree_with_the_predictions(stack):
    dataset = stack.upload(FAITHFUL)

    def drawn_and_predicted(**model):
        fit = stack.fit(request_on(dataset, {"n_starts": 1, "max_iter": 10}, **model))
        figure = plots(page_text(stack, f"/fits/{fit['id']}/picture"))[0]
        return figure, stack.get(f"/v1/fits/{fit['id']}/predictions"), fit["result"]["parameters"]

    series, predicted, _ = drawn_and_predicted(family="hmm", n_components=2)
    assert named(series, "State 1")["x"] == [step for step, k in enumerate(predicted["label"], 1) if k == 1]

    series, predicted, _ = drawn_and_predicted(family="state_space", n_components=1, columns=["waiting"])
    lower, upper, mean = (np.array(trace["y"]) for trace in series["data"][1:])
    assert mean == pytest.approx(np.ravel(predicted["smoothed"]))
    assert upper - lower == pytest.approx(2 * stats.norm.ppf(0.975) * np.ravel(predicted["smoothed_sd"]))

    fit = stack.fit(
        request_on(dataset, {}, family="state_space", columns=["waiting"], trend="damped", seasons=[2])
    )
    predicted = stack.get(f"/v1/fits/{fit['id']}/predictions")
    parts = plots(page_text(stack, f"/fits/{fit['id']}/picture"))[1:]
    for part, name in zip(parts, ("level", "trend", "season"), strict=True):
        assert part["data"][0]["y"] == pytest.approx(np.ravel(predicted[name]), abs=1e-6)
    assert "damped trend, season 2" in page_text(stack, f"/fits/{fit['id']}")

    lines, _, parameters = drawn_and_predicted(
        family="regression_mixture", n_components=2, response_column="waiting"
    )
    line, (intercept, slope) = lines["data"][-1], parameters["coefficients"][-1]
    assert line["y"] == pytest.approx(intercept + slope * np.array(line["x"]))


@pytest.mark.parametrize(
    ("form", "place", "words"),
    [
        ({"model.columns": key_of(samples.KIND)}, "model.columns", "untick"),  # text
        ({"model.columns": ""}, "model.columns", "Tick at least one"),
        ({"model.weight_column": key_of(samples.WHO)}, "model.weight_column", "<s>who"),
        ({"model.weight_column": "a"}, "model.columns", "in “Weight column” and in “Columns”"),
        ({"model.n_components": "5-2"}, "model.n_components", "a range such as 2-5"),
        ({"model.n_components": "200"}, "model.n_components", "“Components (K)” is 200"),
        ({"options.max_iter": "0"}, "options.max_iter", "Enter 1 or more"),
        ({"options.n_starts": "99999"}, "options.n_starts", "“Starts” is 99,999"),
        ({"options": "[1"}, "options", "JSON object"),
        ({"options": '{"seed": -1}'}, "options", "'seed': Enter 0 or more"),
        ({"name": "n" * 501}, "name", "at most 500 characters"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_error_is_put_beside_its_field_in_the_forms_words(stack, marked_up, form, place, words):
    choice = {"dataset_id": marked_up["id"], "family": "gaussian_mixture"}
    reply = stack.http.post("/fits/new", params=choice, data={"model.columns": "a"} | form)
    assert reply.status_code in (413, 422)
    ((found, message),) = re.findall(r'id="([\w.]+)-help">\s*<p class="error"[^>]*>(.*?)</p>', reply.text)
    assert found == place and words in html.unescape(message)


def test_bootstrap_intervals_are_shown(stack, faithful):
    fit = stack.fit(request_on(faithful, {"n_starts": 1, "bootstrap": 10}, n_components=2))
    (lower, upper), mean = (
        fit["result"]["intervals"]["means"][1][1],
        fit["result"]["parameters"]["means"][1][1],
    )
    text = page_text(stack, f"/fits/{fit['id']}")
    assert f"{lower:.2f} to {upper:.2f}" in text and "means[" not in text
    row = samples.table_rows(page_text(stack, f"/fits/{fit['id']}/estimates"), "Means")[-1]
    assert (row["Component"], row["Column"], row["Lower 95%"]) == ("Component 1", "waiting", f"{lower:.2f}")
    bars = plots(page_text(stack, f"/fits/{fit['id']}/picture"))[0]["data"][-1]["error_y"]
    assert bars["arrayminus"] + bars["array"] == pytest.approx([mean - lower, upper - mean])
    assert "error_y" not in page_text(stack, f"/fits/{fit['id']}/picture", iteration=0)


def test_the_commands_submit_the_same_fit_whatever_its_names(stack):
    fit = stack.fit(samples.marked_up_request(stack.upload(samples.marked_up_table()), "gaussian_mixture"))
    text = page_text(stack, f"/fits/{fit['id']}")
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    for program in (["sh", "-c", command(text, "curl")], [sys.executable, "-c", command(text, "python")]):
        subprocess.run(program, check=True, capture_output=True, env=environment)
    copies = stack.items("/v1/fits", dataset_id=fit["dataset_id"])
    assert len(copies) == 3
    assert all(
        copy[name] == fit[name] for copy in copies for name in ("name", "metadata", "model", "options")
    )


def test_every_family_is_shown_without_a_figure_of_its_own_and_without_its_data_set(stack):
    dataset = stack.upload(samples.marked_up_table())
    made = [stack.fit(samples.marked_up_request(dataset, family, max_iter=3)) for family in FAMILIES]
    for fit in made:
        (fallback,) = scatter.draw(context_of(stack, fit)).charts
        assert len(fallback.traces[0]["x"])
    stack.http.delete(f"/v1/datasets/{dataset['id']}").raise_for_status()
    for fit in made:
        text = page_text(stack, f"/fits/{fit['id']}")
        assert "data set has been deleted" in text and "/export" in text and "/predictions" not in text
        assert dataset["id"] not in text and "curl" not in text
        figure = page_text(stack, f"/fits/{fit['id']}/picture")
        assert plots(figure) or "has been deleted" in figure


def test_queued_running_cancelled_and_failed_fits_have_pages(stack, faithful):
    running = stack.submit(request_on(faithful, samples.ENDLESS, n_components=2))
    try:
        wait_until(lambda: stack.get(f"/v1/fits/{running}")["progress"]["iteration"])
        queued = stack.submit(request_on(faithful, samples.ENDLESS, n_components=3))
        assert plots(page_text(stack, f"/fits/{running}/picture"))
        for path in ("/", f"/fits/{running}", f"/fits/{queued}", f"/compare?fit={running}&fit={queued}"):
            assert "data-live" in page_text(stack, path)
        stack.http.post(f"/v1/fits/{queued}/cancel")
    finally:
        stack.http.post(f"/v1/fits/{running}/cancel")
    assert "The fit was cancelled" in page_text(stack, f"/fits/{queued}")
    with stack.engine.begin() as connection:
        failure = {"status": "failed", "error": {"code": "worker_lost", "detail": "It <died>."}}
        connection.execute(update(fits).where(fits.c.id == running).values(failure))
    text = page_text(stack, f"/fits/{running}")
    assert "It &lt;died&gt;." in text and plots(text) and "data-live" not in text


def test_many_components_and_columns_stay_apart_and_bounded(stack):
    rng = np.random.default_rng(0)
    cells = 5 * rng.normal(size=(70, 12)).repeat(10, axis=1) + rng.normal(size=(70, 120))
    dataset = stack.upload(as_csv({f"c{j}": column for j, column in enumerate(cells)}))
    fit = stack.fit(request_on(dataset, n_components=12, covariance="EII"))
    assert "Shown in part" in page_text(stack, f"/fits/{fit['id']}")
    assert "Shown in part" not in page_text(stack, f"/fits/{fit['id']}", whole=True)
    (figure,) = plots(page_text(stack, f"/fits/{fit['id']}/picture", x=69, y="nonsense"))
    assert figure["layout"]["xaxis"]["title"]["text"] == "c69"
    assert len({(mean["marker"]["color"], mean["marker"]["symbol"]) for mean in figure["data"][-12:]}) == 12
    assert "49 to 70 of 70" in page_text(stack, f"/datasets/{dataset['id']}", first=48)


def test_every_kind_of_column_has_a_profile(stack):
    columns = {
        "n": [1, 1, 1, 3], "huge": [-1.7e308, 0.5, 1.7e308, 2], "same": [2.5] * 4, "none": [None] * 4,
        "flag": ["true", "false", "true", None], "day": ["1969-07-20", "2025-01-02", None, "2025-03-04"],
    }  # fmt: skip
    text = page_text(stack, f"/datasets/{stack.upload(as_csv(columns))['id']}")
    assert re.findall("<title>([123]: .*?)</title>", text) == ["1: 75.0%", "2: 0.0%", "3: 25.0%"]
    assert all(each in text for each in ("4 missing", "<span>1969-07-20</span>", "66.7%"))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_form_works_as_it_opens(stack, family):
    is_measured = family not in ("dawid_skene", "item_response", "multinomial_mixture")
    example = FAMILIES[family].example_request()["data"]
    columns = dict(zip(example["columns"], zip(*example["rows"], strict=True), strict=True))
    table = FAITHFUL if is_measured else as_csv(columns)
    choice = {"dataset_id": stack.upload(table)["id"], "family": family}
    text = page_text(stack, "/fits/new", **choice)
    form = dict(
        re.findall(r'<select id="(model\.\w+_column)"(?:(?!</select>).)*?"([^"]+)" selected', text, re.DOTALL)
    )
    form["model.columns"] = re.findall(r'name="model.columns" value="([^"]+)" checked', text)
    reply = stack.http.post("/fits/new", params=choice, data=form)
    assert reply.status_code == 303, re.findall('class="(?:error|banner).*', reply.text)
    assert stack.get("/v1" + reply.headers["location"])["model"]["family"] == family
    stack.http.delete("/v1" + reply.headers["location"])


def test_rows_are_scored_as_a_new_sequence_unless_they_are_said_to_follow(stack, faithful):
    fit = stack.fit(request_on(faithful, {"n_starts": 1, "max_iter": 5}, family="hmm", n_components=2))
    for follows, query in ((False, {}), (True, {"continue": "true"})):
        text = page_text(stack, f"/fits/{fit['id']}/evaluate", dataset_id=faithful["id"], **query)
        download = html.unescape(re.search('href="([^"]*)" data-keeps', text)[1])
        assert f"continue={follows}" in download and stack.http.get(download).is_success


def test_a_stray_word_is_explained_in_the_form_and_costs_a_sequence_only_its_row(stack, faithful):
    lines = FAITHFUL.read_text().splitlines()
    lines[9] = "ERR,70"
    dataset = stack.upload("\n".join(lines).encode())
    refusal = stack.http.post(
        "/fits/new", params={"dataset_id": dataset["id"]}, data={"name": "at once"}
    ).text
    assert "Untick the column" in refusal and "missing=" not in refusal
    assert re.findall(r'name="model.columns" value="(\w+)" checked', refusal) == ["eruptions", "waiting"]
    fit = stack.fit(request_on(faithful, {"n_starts": 1, "max_iter": 5}, family="hmm", n_components=2))
    text = page_text(stack, f"/fits/{fit['id']}/evaluate", dataset_id=dataset["id"])
    assert "1 row could not be scored" in text and "in row 9" in text


def test_rivals_model_the_same_columns_and_are_found_by_name(stack, faithful, marked_up):
    fit, rival = (stack.fit(request_on(faithful, name=name, n_components=1)) for name in ("own", "Älter"))
    other = stack.fit(request_on(marked_up, name="Älter too", columns=["a"], n_components=1))
    text = page_text(stack, f"/fits/{fit['id']}/evaluate", find="älter")
    assert re.findall('<option value="(fit_.*?)"', text) == [rival["id"]] and other["id"] not in text


def test_levels_on_an_axis_are_in_their_natural_order(stack):
    levels, places = ["low", "medium", "high"], np.arange(30) % 3
    dataset = stack.upload(as_csv({"dose": np.take(levels, places), "y": places + np.arange(30) / 1000}))
    for name, model in (
        ("yaxis", {"family": "hmm", "columns": ["dose"]}),
        ("xaxis", {"family": "regression_mixture", "response_column": "y"}),
    ):
        fit = stack.fit(request_on(dataset, n_components=1, **model))
        chart = plots(page_text(stack, f"/fits/{fit['id']}/picture"))[0]
        assert chart["layout"][name]["ticktext"] == levels
        assert np.round(chart["data"][0][name[0]]).tolist() == places.tolist()
        assert chart["data"][-1]["y"][:3] == pytest.approx([0, 1, 2], abs=0.02)


def test_the_table_of_sizes_has_the_likelihood_ratio_test(stack, faithful):
    options = {"n_starts": 1, "likelihood_ratio_test": 3}
    fit = stack.fit(request_on(faithful, options, n_components=[1, 2], covariance="full"))
    table = page_text(stack, f"/fits/{fit['id']}").partition('id="enumeration"')[2].partition("</table>")[0]
    assert "BLRT p" in table and re.findall(r">([^<>]*)</td>\s*</tr>", table) == ["–", "0.250"]


def test_the_list_is_filtered_and_paged(stack):
    dataset = stack.upload(FAITHFUL)
    made = [stack.submit(request_on(dataset, name=f"paged-{n % 2}", n_components=1)) for n in range(27)]
    stack.wait(made[-1])
    first = page_text(stack, "/", dataset_id=dataset["id"])
    second = stack.http.get(html.unescape(re.search('href="([^"]*)">Older', first)[1])).text
    assert re.findall('href="/fits/(fit_.*?)"', first + second) == made[::-1]
    assert page_text(stack, "/", name="PAGED-1").count('href="/fits/fit_') == 13
    assert "No fit matches" in page_text(stack, "/", dataset_id=dataset["id"], status="failed")


def test_a_search_matches_what_is_shown_in_any_case_as_plain_text(service):
    fit = service.fit(
        request_on(service.upload(FAITHFUL), name="Old Faithful (Österreich) 100%", n_components=1)
    )
    for text, is_found in [
        ("old", 1),
        ("faith OLD", 1),
        ("(österreich", 1),
        ("O\u0308STER", 1),
        (fit["id"][:16], 1),
        (fit["id"][6:16], 0),
        ("O.d", 0),
        ("\x00", 0),
        ("0%", 1),
        ("O_d", 0),
        ("O%l", 0),
    ]:
        listed = page_text(service, "/", name=text, dataset_id=fit["dataset_id"])
        assert listed.count(f'href="/fits/{fit["id"]}"') == is_found, text


def test_bad_addresses_get_a_page_that_says_why(stack):
    assert "no such fit" in page_text(stack, "/fits/fit_unknown", 404)
    assert "no such page" in page_text(stack, "/elsewhere", 404)
    assert "bad `before`" in page_text(stack, "/", 422, before="x")
    assert "no such family" in page_text(stack, "/fits/new", 422, family="x")


def test_plotly_is_served_compressed_and_cached(stack):
    reply = stack.http.get(re.search('data-plotly="(.*?)"', page_text(stack, "/"))[1])
    assert "plotly.js v" in reply.text[:100] and "immutable" in reply.headers["cache-control"]
    assert reply.num_bytes_downloaded < len(reply.content) / 2
