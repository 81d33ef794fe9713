"""A run's trace, thinned to what a chart can show, and its charts."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sqlalchemy import Row

from emserve.numerics.arrays import Array
from emserve.store.queries import Project, leading_run
from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import ACCENT, FAINT, HIGHLIGHT, INK, Chart, LegendEntry

POINTS, OTHER_RUN_POINTS, SPARK_POINTS, REPLAY_STOPS = 160, 40, 24, 120
OTHER_RUNS = 10
LONG_RUN = 200  # iterations. A longer run gets a log axis, so that its first steps stay visible


def thin(last: int, most: int) -> list[int]:
    """Up to `most` of 1 … last, ends included: half spread evenly, half crowded early, where EM gains most."""
    if last <= most:
        return list(range(1, last + 1))
    spread = np.r_[np.geomspace(1, last, most // 2), np.linspace(1, last, most // 2)]
    return np.unique(spread.round().astype(int)).tolist()


@dataclass(frozen=True)
class Trace:
    """A run's thinned trace. Each array begins with the start, which has no ELBO.

    The log-prior p is included, since the bound that EM keeps is on ℓ + p.
    """

    run: Row[Any]
    iteration: Array
    objective: Array  # ℓ + p
    elbo: Array  # ELBO + p
    log_prior: Array
    accelerated: Array

    @property
    def plus_prior(self) -> str:
        """What to write after "ℓ" and "ELBO"."""
        return " + p" if self.log_prior.any() else ""

    def without_prior(self) -> "Trace":
        p = self.log_prior
        return replace(self, objective=self.objective - p, elbo=self.elbo - p, log_prior=np.zeros_like(p))

    @property
    def is_thinned(self) -> bool:
        return len(self.iteration) <= self.iteration[-1]

    @property
    def replay_stops(self) -> list[int]:
        """Iterations that have a snapshot."""
        stride, last = self.run.snapshot_stride, self.run.n_iterations
        return sorted({0, *(stride * step for step in thin(last // stride, REPLAY_STOPS)), last})


def read_trace(project: Project, fit_id: str, run: Row[Any], most: int = POINTS) -> Trace:
    rows = project.iterations_at(fit_id, run.run, thin(run.n_iterations, most))
    log_prior = np.array([run.initial_log_prior, *(row.log_prior for row in rows)])
    elbo = np.array(
        [np.nan, *(min(row.elbo, row.log_likelihood) for row in rows)]
    )  # above ℓ only by rounding
    return Trace(
        run,
        np.array([0, *(row.iteration for row in rows)]),
        np.array([run.initial_log_likelihood, *(row.log_likelihood for row in rows)], float) + log_prior,
        elbo + log_prior,
        log_prior,
        np.array([False, *(row.step == "accelerated" for row in rows)]),
    )


def read_traces(project: Project, fit: Row[Any], others: int = OTHER_RUNS) -> list[Trace]:
    """The leading run, then the best others of the same candidate. Empty until there is a run."""
    leader = leading_run(fit)
    runs = [] if leader is None else project.run_and_rivals(fit.id, leader, others)
    return [
        read_trace(project, fit.id, run, POINTS if run.run == leader else OTHER_RUN_POINTS) for run in runs
    ]


def sparkline(project: Project, fit: Row[Any]) -> str | None:
    """The ELBO as the points of an SVG polyline in a box of 100 by 24."""
    run, last = leading_run(fit), fit.result["n_iterations"] if fit.result else fit.progress["iteration"]
    rows = [] if run is None else project.iterations_at(fit.id, run, thin(last or 0, SPARK_POINTS))
    if not rows:
        return None
    x, y = np.array([(row.iteration, row.elbo + row.log_prior) for row in rows]).T
    if charts.is_flat(y):
        return "0,12 100,12"
    x, y = 100 * (x - x[0]) / np.ptp(x), 24 * (y.max() - y) / np.ptp(y)
    return " ".join(f"{across:.1f},{down:.1f}" for across, down in zip(x, y, strict=True))


def iteration_axis(last: int) -> dict[str, Any]:
    if last > LONG_RUN:
        return charts.axis("Iteration (log scale)", type="log", dtick=1, range=[0, np.log10(last) * 1.02])
    ticks = {"dtick": 1} if last < 8 else {}
    return charts.axis("Iteration", range=[-0.02 * last, 1.02 * last], **ticks)


def heights_in_view(trace: Trace, last: int) -> Array:
    """The values that the y axis must cover. A start far below the rest is left out, as it would flatten them."""
    start, rest = trace.objective[0], np.r_[trace.elbo[1:], trace.objective[1:]]
    is_far = len(rest) > 4 and (last > LONG_RUN or rest.min() - start > 3 * np.ptp(rest) > 0.01)
    return rest if is_far else np.r_[start, rest]


def trace_charts(traces: list[Trace]) -> list[Chart]:
    if not traces or len(traces[0].iteration) < 2:
        return []
    leader, *others = traces
    gains = [] if charts.is_flat(leader.objective) else [_gain_chart(leader)]
    return [_elbo_chart(leader, others), *gains]


def _elbo_chart(trace: Trace, others: list[Trace]) -> Chart:
    x, last, fast = trace.iteration, int(trace.iteration[-1]), trace.accelerated
    shape, p = "linear" if trace.is_thinned else "hv", trace.plus_prior
    tip = "Iteration %{x}<br>%{meta[0]} %{y:,.4f}"
    data = [
        charts.line(other.iteration, other.objective, FAINT, tip, width=1, shape=shape)
        | {"meta": [f"Run {other.run.run}: ℓ{p}"]}
        for other in others
    ]
    data += [
        charts.line(x[1:], trace.objective[1:], INK, width=0, shape=shape),
        charts.line(x[1:], trace.elbo[1:], ACCENT, tip, shape=shape)
        | {"meta": [f"ELBO{p}"], "fill": "tonexty", "fillcolor": charts.tint(ACCENT, 0.22)},
        charts.line(x, trace.objective, INK, tip, shape=shape, width=1.5) | {"meta": [f"ℓ{p}"]},
    ]
    legend = [
        LegendEntry("Log-likelihood ℓ + log-prior p" if p else "Log-likelihood ℓ", INK, "━"),
        LegendEntry(f"ELBO{p}", ACCENT, "━"),
        LegendEntry("KL gap", "var(--gap)", "■"),
    ]
    if len(x) == 2:  # one iteration gives the ELBO no line
        data.append(charts.dots(x[1:], trace.elbo[1:], ACCENT))
    if fast.any():
        steps = charts.dots(x[fast], trace.objective[fast], HIGHLIGHT, tip, symbol="triangle-up", size=8)
        data.append(steps | {"meta": [f"Accelerated step: ℓ{p}"]})
        legend.append(LegendEntry("Accelerated", HIGHLIGHT, "▲"))
    if others:
        legend.append(LegendEntry("Other runs", FAINT, "━"))
    heights = heights_in_view(trace, last)
    layout = {
        "xaxis": iteration_axis(last),
        "yaxis": charts.score_axis("Log-likelihood + log-prior" if p else "Log-likelihood", heights),
    }
    return Chart("Bound and likelihood", data, layout, legend, height=270)


def _gain_chart(trace: Trace) -> Chart:
    x, fast = trace.iteration[1:], trace.accelerated[1:]
    gains = np.diff(trace.objective) / np.diff(trace.iteration)
    gaps = (trace.objective - trace.elbo)[1:]
    rounding = 1e-14 * abs(trace.objective[-1])  # a log axis would magnify rounding error
    gains, gaps = (np.where(each > rounding, each, np.nan) for each in (gains, gaps))
    tip = "Iteration %{x}<br>%{meta[0]} %{y:.3g}"
    marked = {"mode": "lines+markers", "marker": {"size": 4 if len(x) < 30 else 2}}
    data = [
        charts.line(x, gaps, ACCENT, tip, width=1.5) | marked | {"meta": ["KL gap"]},
        charts.line(x, gains, INK, tip, width=1.5) | marked | {"meta": ["Gain"]},
        charts.dots(x[fast], gains[fast], HIGHLIGHT, symbol="triangle-up", size=8),
    ]
    layout = {
        "xaxis": iteration_axis(int(x[-1])),
        "yaxis": charts.axis("Nats (log scale)", type="log", tickformat=".0e", nticks=5),
    }
    legend = [LegendEntry(f"Gain in ℓ{trace.plus_prior}", INK, "━"), LegendEntry("KL gap", ACCENT, "━")]
    return Chart("Gain per iteration", data, layout, legend, height=170)
