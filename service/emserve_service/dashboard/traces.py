"""Traces thinned to what a chart can show, and the charts of a run's climb."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sqlalchemy import Row

from emserve.numerics.arrays import Array
from emserve.store.queries import Project, leading_run
from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import ACCENT, FAINT, INK, LIVELY, Chart, Key

POINTS, RIVAL_POINTS, SPARK_POINTS, REPLAY_STOPS = 160, 40, 24, 120
RIVALS = 10
LONG_RUN = 200  # iterations, beyond which the first few show only on a log axis


def thin(last: int, most: int) -> list[int]:
    """Up to `most` of 1 … last, ends included: half spread evenly, half crowded early, where EM gains most."""
    if last <= most:
        return list(range(1, last + 1))
    spread = np.r_[np.geomspace(1, last, most // 2), np.linspace(1, last, most // 2)]
    return np.unique(spread.round().astype(int)).tolist()


@dataclass(frozen=True)
class Climb:
    """A run's thinned trace. Each array begins with the start, which has no ELBO."""

    run: Row[Any]
    iteration: Array
    log_likelihood: Array
    elbo: Array
    accelerated: Array

    @property
    def is_thinned(self) -> bool:
        return len(self.iteration) <= self.iteration[-1]

    @property
    def replay_stops(self) -> list[int]:
        """Iterations that have a snapshot."""
        stride, last = self.run.snapshot_stride, self.run.n_iterations
        return sorted({0, *(stride * step for step in thin(last // stride, REPLAY_STOPS)), last})


def read_climb(project: Project, fit_id: str, run: Row[Any], most: int = POINTS) -> Climb:
    rows = project.iterations_at(fit_id, run.run, thin(run.n_iterations, most))
    return Climb(
        run,
        np.array([0, *(row.iteration for row in rows)]),
        np.array([run.initial_log_likelihood, *(row.log_likelihood for row in rows)], float),
        np.array([np.nan, *(row.elbo for row in rows)]),
        np.array([False, *(row.step == "accelerated" for row in rows)]),
    )


def read_climbs(project: Project, fit: Row[Any], rivals: int = RIVALS) -> list[Climb]:
    """The leading run, then the best others of the same candidate. Empty until there is a run."""
    leader = leading_run(fit)
    runs = [] if leader is None else project.run_and_rivals(fit.id, leader, rivals)
    return [read_climb(project, fit.id, run, POINTS if run.run == leader else RIVAL_POINTS) for run in runs]


def sparkline(project: Project, fit: Row[Any]) -> str | None:
    """The ELBO as the points of an SVG polyline in a box of 100 by 24."""
    run, last = leading_run(fit), fit.result["n_iterations"] if fit.result else fit.progress["iteration"]
    rows = [] if run is None else project.iterations_at(fit.id, run, thin(last or 0, SPARK_POINTS))
    if not rows:
        return None
    x, y = np.array([(row.iteration, row.elbo) for row in rows]).T
    if len(rows) == 1 or np.ptp(y) == 0:
        return "0,12 100,12"
    x, y = 100 * (x - x[0]) / np.ptp(x), 24 * (y.max() - y) / np.ptp(y)
    return " ".join(f"{across:.1f},{down:.1f}" for across, down in zip(x, y, strict=True))


def iteration_axis(last: int) -> dict[str, Any]:
    if last > LONG_RUN:
        return charts.axis("Iteration (log scale)", type="log", dtick=1, range=[0, np.log10(last) * 1.02])
    ticks = {"dtick": 1} if last < 8 else {}
    return charts.axis("Iteration", range=[-0.02 * last, 1.02 * last], **ticks)


def heights_in_view(climb: Climb, last: int) -> Array:
    """The start is left below the chart where it would flatten all the rest."""
    start, rest = climb.log_likelihood[0], np.r_[climb.elbo[1:], climb.log_likelihood[1:]]
    is_far = len(rest) > 4 and (last > LONG_RUN or rest.min() - start > 3 * np.ptp(rest) > 0.01)
    return rest if is_far else np.r_[start, rest]


def climb_charts(climbs: list[Climb]) -> list[Chart]:
    if not climbs or len(climbs[0].iteration) < 2:
        return []
    return [_staircase(climbs[0], climbs[1:]), _gains(climbs[0])]


def _staircase(climb: Climb, rivals: list[Climb]) -> Chart:
    x, last, fast = climb.iteration, int(climb.iteration[-1]), climb.accelerated
    shape = "linear" if climb.is_thinned else "hv"
    tip = "Iteration %{x}<br>%{meta[0]} %{y:,.4f}"
    traces = [
        charts.line(rival.iteration, rival.log_likelihood, FAINT, tip, width=1, shape=shape)
        | {"meta": [f"Run {rival.run.run}: ℓ"]}
        for rival in rivals
    ]
    traces += [
        charts.line(x[1:], climb.log_likelihood[1:], INK, width=0, shape=shape),
        charts.line(x[1:], climb.elbo[1:], ACCENT, tip, shape=shape)
        | {"meta": ["ELBO"], "fill": "tonexty", "fillcolor": charts.tint(ACCENT, 0.22)},
        charts.line(x, climb.log_likelihood, INK, tip, shape=shape, width=1.5) | {"meta": ["ℓ"]},
    ]
    legend = [Key("Log-likelihood ℓ", INK, "━"), Key("ELBO", ACCENT, "━"), Key("KL gap", "var(--gap)", "■")]
    if fast.any():
        steps = charts.dots(x[fast], climb.log_likelihood[fast], LIVELY, tip, symbol="triangle-up", size=8)
        traces.append(steps | {"meta": ["Accelerated step: ℓ"]})
        legend.append(Key("Accelerated", LIVELY, "▲"))
    if rivals:
        legend.append(Key("Other runs", FAINT, "━"))
    heights = charts.padded(heights_in_view(climb, last))
    layout = {"xaxis": iteration_axis(last), "yaxis": charts.score_axis("Log-likelihood", heights)}
    return Chart("Bound and likelihood", traces, layout, legend, height=270)


def _gains(climb: Climb) -> Chart:
    x, fast = climb.iteration[1:], climb.accelerated[1:]
    gains = np.diff(climb.log_likelihood) / np.diff(climb.iteration)
    gaps = (climb.log_likelihood - climb.elbo)[1:]
    rounding = 1e-15 * abs(climb.log_likelihood[-1])  # which a log axis would blow up into a pattern
    gains, gaps = (np.where(each > rounding, each, np.nan) for each in (gains, gaps))
    tip = "Iteration %{x}<br>%{meta[0]} %{y:.3g}"
    marked = {"mode": "lines+markers", "marker": {"size": 4 if len(x) < 30 else 2}}
    traces = [
        charts.line(x, gaps, ACCENT, tip, width=1.5) | marked | {"meta": ["KL gap"]},
        charts.line(x, gains, INK, tip, width=1.5) | marked | {"meta": ["Gain"]},
        charts.dots(x[fast], gains[fast], LIVELY, symbol="triangle-up", size=8),
    ]
    layout = {
        "xaxis": iteration_axis(int(x[-1])),
        "yaxis": charts.axis("Nats (log scale)", type="log", tickformat=".0e", nticks=5),
    }
    legend = [Key("Gain in ℓ", INK, "━"), Key("KL gap", ACCENT, "━")]
    return Chart("Gain per iteration", traces, layout, legend, height=170)
