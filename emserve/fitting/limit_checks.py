"""A fit's counts, memory and computing time, held to the limits before it is accepted."""

from math import inf, prod

from emserve.blocks.source import Source
from emserve.em.data import Rows
from emserve.errors import Notice
from emserve.fitting.groups.cost import seconds_in_all
from emserve.fitting.plan import Plan
from emserve.limits import Limits
from emserve.model.selection import Candidate, Grid
from emserve.model.sequences import SequenceFamily
from emserve.schemas.requests import Options
from emserve.search.budget import search_budget
from emserve.specs.base import ModelSpec
from emserve.specs.layout import Layout

SLOW_SECONDS = 600


def enforce_counts(options: Options, limits: Limits) -> None:
    n_starts = options.n_starts or 1
    limits.enforce("max_starts", n_starts, "options.n_starts", "Ask for fewer")
    limits.enforce("max_iterations", options.max_iter, "options.max_iter", "Ask for fewer")
    if options.tol == 0:
        subject = "With tol 0, n_starts × max_iter"
        limits.enforce("max_iterations", n_starts * options.max_iter, subject, "Ask for fewer")
    limits.enforce("max_replicates", options.bootstrap or 0, "options.bootstrap", "Ask for fewer")
    limits.enforce(
        "max_replicates", options.likelihood_ratio_test or 0, "options.likelihood_ratio_test", "Ask for fewer"
    )


def enforce_memory(
    spec: ModelSpec,
    layout: Layout,
    grid: Grid,
    options: Options,
    source: Source,
    sample: Rows,
    limits: Limits,
) -> None:
    """A rough estimate, meant to refuse only what is out of all proportion."""
    n_rows = source.n_rows
    sizes = grid.sizes[:8] if grid.auto_sizes else grid.sizes
    largest = spec.for_candidate(Candidate(sizes[-1], grid.structures[-1])).build(layout)
    n_starts = search_budget(largest, n_rows, options.n_starts).n_starts
    numbers = sum(prod(spec.shape) for spec in largest.specs.values())
    n_bytes = 8 * numbers * (20 * n_starts + 4 * (options.bootstrap or 0))
    hint = "Use fewer columns, components or starts, or a diagonal covariance"
    unit_bytes = largest.unit_bytes(source.longest_unit, sample) if isinstance(largest, SequenceFamily) else 0
    if unit_bytes > n_bytes:
        hint = "Split the longest sequence into several, or use fewer columns or components"
    limits.enforce("max_fit_bytes", n_bytes + unit_bytes, "The fit's estimated memory in bytes", hint)


def with_seconds(plan: Plan, n_rows: int, limits: Limits) -> Plan:
    seconds = min(seconds_in_all(plan, n_rows), plan.options.max_seconds or inf)
    hint = "Set options.max_seconds, use fewer rows, candidates or iterations"
    limits.enforce("max_fit_seconds", seconds, "The fit's estimated computing time in seconds", hint)
    warnings = [*plan.warnings, _slow_fit(plan, seconds)] if seconds > SLOW_SECONDS else plan.warnings
    return plan.changed(seconds=round(seconds, 1), warnings=warnings)


def _slow_fit(plan: Plan, seconds: float) -> Notice:
    grid = plan.grid
    cheaper = {
        "one number in model.n_components": len(grid.sizes) > 1,
        "the covariance 'diag'": grid.structures[-1] not in (None, "diag", "spherical"),
        "fewer columns": len(plan.layout.variables) > 20,
        "a smaller options.bootstrap": plan.options.bootstrap,
        "a smaller options.likelihood_ratio_test": plan.options.likelihood_ratio_test,
        "options.n_starts 1": plan.options.n_starts != 1 and not plan.init,
        "a sample of the rows": True,
    }
    detail = (
        f"This fit may take about {seconds / 60:,.0f} minutes of one processor. It would be quicker with "
        f"{', '.join(name for name, applies in cheaper.items() if applies)}, or options.max_seconds."
    )
    return Notice("slow_fit", detail)
