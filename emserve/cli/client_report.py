"""A finished fit, and a list of fits, as a person reads them."""

from collections.abc import Container, Iterator
from datetime import UTC, datetime
from operator import itemgetter
from typing import Any

from emserve.cli.client_text import GAP, clipped, heading, paragraph, spelled, table, width
from emserve.client.dataset import Dataset
from emserve.client.fit import Fit

MOST_ROWS, MOST_CANDIDATES = 30, 4
INDENT = "  "
TRAITS = {"covariance": "covariance", "noise": "noise", "distribution": "response"}
PARTS = {
    "hmm": "state",
    "state_space": "state dimension",
    "factor_analysis": "factor",
    "latent_class": "class",
    "dawid_skene": "class",
}


def fit_report(fit: Fit, dataset: Dataset) -> str:
    summary = fit.summary()
    sections = [
        _headline(fit),
        *_candidates(fit),
        *_components(summary),
        *map(_family_table, summary["tables"]),
    ]
    if warnings := list(dict.fromkeys([*dataset.warnings, *fit.warnings])):
        sections.append(
            "\n".join([heading("Warnings"), *(paragraph(each.detail, "  - ") for each in warnings)])
        )
    return "\n\n".join([*sections, f"Fit        {fit.id}\nDashboard  {fit.url}"])


def _headline(fit: Fit) -> str:
    result = fit.result
    model, family = result["model"], result["model"]["family"]
    size = model.get("n_components") or len(result["parameters"]["weights"])
    traits = [_counted(size, PARTS.get(family, "component"))]
    traits += [f"{model[field]} {noun}" for field, noun in TRAITS.items() if model.get(field)]
    unit = "item" if "item_column" in model else "row"
    ending = "Converged in" if result["converged"] else f"Stopped ({result['stop_reason']}) after"
    search = f"{ending} {_counted(result['n_iterations'], 'iteration')}"
    if result["n_starts"] > 1:
        search += f"; {result['n_starts_at_best']:,} of {result['n_starts']:,} starts reached this optimum"
    figures = (
        f"{_counted(result['n_rows'], unit)}, {_counted(result['n_parameters'], 'parameter')}, "
        f"log-likelihood {result['log_likelihood']:,.2f}, BIC {result['bic']:,.2f}"
    )
    title = f"{family}: {', '.join(traits)}"
    return "\n".join([heading(title), paragraph(figures), paragraph(search)])


def _candidates(fit: Fit) -> Iterator[str]:
    tried, criterion = fit.candidates().to_records(), fit.document["options"]["criterion"]
    if len(tried) < 2:
        return
    scored = sorted((each for each in tried if each[criterion] is not None), key=itemgetter(criterion))
    best = sorted(scored, key=lambda each: not each["selected"])[:MOST_CANDIDATES]
    fields = [field for field in ("n_components", "covariance") if best[0].get(field)]
    rows = [
        [
            "",
            *("k" if field == "n_components" else field for field in fields),
            "log-likelihood",
            criterion.upper(),
        ]
    ]
    for each in best:
        # Only a degenerate model scores better than the one that was chosen.
        verdict = (
            "chosen" if each["selected"] else "degenerate" if each[criterion] < best[0][criterion] else ""
        )
        figures = (f"{each[figure]:,.2f}" for figure in ("log_likelihood", criterion))
        rows.append([verdict, *(str(each[field]) for field in fields), *figures])
    title = f"Best of {len(tried):,} models by {criterion.upper()} (lower is better)"
    yield _section(title, rows)


def _components(summary: dict[str, Any]) -> Iterator[str]:
    if not (components := summary["components"]):
        return

    def across(field: str, style: str) -> list[str]:
        return ["-" if each[field] is None else format(each[field], style) for each in components]

    part, numbers = PARTS.get(summary["family"], "component"), across("component", "d")
    rows = [[part, *numbers, "overall"]]
    if any(each["class"] for each in components):
        rows = [["class", *across("class", "s"), "overall"], ["label", *numbers, ""]]
    rows += [
        ["size", *across("size", ",.0f"), f"{sum(each['size'] for each in components):,.0f}"],
        ["share", *across("share", ".1%"), ""],
        ["certainty", *across("certainty", ".1%"), ""],
    ]
    typical = [
        [name, *spelled([*values, summary["overall"].get(name)])]
        for name in components[0]["typical"]
        if (values := [each["typical"][name] for each in components]) != [None] * len(components)
    ]
    if typical:
        yield _section("Sizes and typical values", [*rows, [""] * len(rows[0]), *typical])
    else:
        yield _section("Sizes", [row[:-1] for row in rows])


def _family_table(found: dict[str, Any]) -> str:
    columns = list(zip(*found["rows"], strict=True))
    words = {0, *(place for place, column in enumerate(columns) if isinstance(column[0], str))}
    rows = zip(*(spelled(column, one_scale=False) for column in columns), strict=True)
    return _section(found["title"], [found["columns"], *map(list, rows)], words)


def _section(title: str, rows: list[list[str]], left: Container[int] = (0,)) -> str:
    shown = rows if len(rows) <= MOST_ROWS + 5 else rows[: MOST_ROWS + 1]
    more = [f"{INDENT}… and {len(rows) - len(shown):,} more on the dashboard"] if shown is not rows else []
    return "\n".join([heading(title), table(shown, left, INDENT), *more])


def fit_list(fits: list[dict[str, Any]]) -> str:
    rows = [["id", "status", "age", "family", "k", "name"]]
    for fit in fits:
        status = f"running {fit['progress']['fraction']:.0%}" if fit["status"] == "running" else fit["status"]
        size = (fit["result"] or fit)["model"].get("n_components")
        age, k = _age(datetime.fromisoformat(fit["created_at"])), str(size) if isinstance(size, int) else "-"
        rows.append([fit["id"], status, age, fit["model"]["family"], k, fit["name"] or "-"])
    *others, _ = zip(*rows, strict=True)
    room = max(width() - sum(max(map(len, column)) + len(GAP) for column in others), 8)
    return table([[*row[:-1], clipped(row[-1], room)] for row in rows], left=(0, 1, 3, 5))


def _age(created: datetime) -> str:
    seconds = max(int((datetime.now(UTC) - created).total_seconds()), 0)
    units = (("d", 86_400), ("h", 3600), ("m", 60))
    return next((f"{seconds // length}{unit}" for unit, length in units if seconds >= length), f"{seconds}s")


def _counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}" + ("" if n == 1 else "es" if noun.endswith("s") else "s")
