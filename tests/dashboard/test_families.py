"""Every family's page in a real browser, on data whose names and levels are all markup."""

import pytest
from playwright.sync_api import expect

from emserve.families.registry import FAMILIES
from tests.dashboard.browser import PHONE, fits_the_screen, wait_until_drawn
from tests.dashboard.samples import (
    COUNT,
    KIND,
    LEVELS,
    NAME,
    X,
    Y,
    command,
    marked_up_request,
    marked_up_table,
    page_text,
)
from tests.servers import wait_until

# What the charts of the model must spell out.
LABELS = {
    "gaussian_mixture": [X, Y],
    "student_t_mixture": [X, Y],
    "latent_class": [X, KIND, *LEVELS],
    "regression_mixture": [X, Y, f"{KIND}[{LEVELS[0]}]"],
    "hmm": [X, "From state"],
    "factor_analysis": [X, Y],
    "state_space": [X],
    "dawid_skene": LEVELS,
    "item_response": ["Ability θ"],
    "multinomial_mixture": [COUNT],
}
INJECTED = "main :is(b, u, s, img, script), .chart tspan[style]"


@pytest.fixture(scope="module")
def dataset(embedded_service):
    return embedded_service.upload(marked_up_table(), name=NAME)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_drawn_with_its_markup_as_text_and_is_fitted_again(
    embedded_service, visit, dataset, family
):
    bootstrap = (
        None if family in ("state_space", "factor_analysis", "item_response", "multinomial_mixture") else 3
    )
    fit = embedded_service.fit(
        marked_up_request(dataset, family, bootstrap=bootstrap, max_iter=200, tol=1e-4)
    )
    page = visit(embedded_service, f"/fits/{fit['id']}")
    page.set_viewport_size(PHONE)
    wait_until_drawn(page)
    assert set(LABELS[family]) <= set(page.locator("#figure :is(svg text, figcaption)").all_text_contents())
    assert page.locator("h1").text_content() == NAME
    assert page.locator(INJECTED).count() == 0
    assert fits_the_screen(page)
    page.get_by_label("Iteration shown").press("Home")
    expect(page.locator("output")).to_have_text("Iteration 0")

    page.get_by_role("link", name="Fit again").click()
    assert page.locator(INJECTED).count() == 0
    page.get_by_role("button", name="Start the fit").click()
    page.wait_for_url("**/fits/fit_*", wait_until="commit")
    again = embedded_service.wait(page.url.rpartition("/")[2])
    assert again["id"] != fit["id"]
    assert all(again[name] == fit[name] for name in ("model", "options", "metadata", "result"))


def test_markup_is_text_when_hovered_and_copied(embedded_service, visit, dataset):
    fit = embedded_service.fit(marked_up_request(dataset, "gaussian_mixture"))
    page = visit(embedded_service, f"/fits/{fit['id']}")
    wait_until_drawn(page)

    def hover_text(k):
        page.locator("#figure .point").nth(k - 2).hover(force=True)
        return "".join(page.locator(".hovertext").all_text_contents())

    for k, level in enumerate(fit["result"]["parameters"]["classes"]):
        wait_until(lambda k=k, level=level: level in hover_text(k))
    page.get_by_role("button", name="Copy curl").click()
    copied = page.evaluate("() => navigator.clipboard.readText()")
    assert copied == command(page_text(embedded_service, f"/fits/{fit['id']}"), "curl")

    for path in ("/", "/datasets", f"/datasets/{dataset['id']}", f"/compare?fit={fit['id']}"):
        page.goto(embedded_service.url + path)
        expect(page.locator("main")).to_contain_text("</script><img src=x")
        assert page.locator(INJECTED).count() == 0
