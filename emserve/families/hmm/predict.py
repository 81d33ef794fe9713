"""The states of given rows under one run's parameters, and what follows from them."""

from dataclasses import replace

import numpy as np

from emserve.distributions.regression.base import Regression
from emserve.em.data import Rows
from emserve.families.hmm import carried, paths
from emserve.families.hmm.base import MarkovModel
from emserve.families.hmm.emission_cache import cache_for
from emserve.families.hmm.forward_backward import infer_states
from emserve.families.hmm.lags import Steps
from emserve.families.hmm.semirings import LogSumProduct, MaxProduct, ScaledSumProduct
from emserve.model.results import RowResults
from emserve.numerics.arrays import Array, Fields, Parameters


def log_transitions(model: MarkovModel, parameters: Parameters, covariates: Array | None) -> Array:
    """[1, K, K], or [1, K, K, n] for the steps from rows with these covariates."""
    return model.transitions.logs(model.transitions.own(parameters), covariates)


def log_entering(model: MarkovModel, parameters: Parameters, steps: Rows) -> Array:
    """[K, sequences] the states' log-probabilities at each first step, given what its sequence carries."""
    first_state = model.first_state
    logs, _ = first_state.at_firsts(first_state.own(parameters), first_state.pack_firsts(steps))
    log_initial = np.broadcast_to(logs[0], (model.n_components, len(steps.first_rows)))
    if (filtered := steps.carried.get(carried.LOG_FILTERED)) is None:
        return log_initial
    continues = ~np.isnan(filtered[:, 0])
    covariates = None
    if model.transitions.covariates:
        covariates = carried.restore(steps.carried[carried.COVARIATES]).T
    semiring = LogSumProduct(log_transitions(model, parameters, covariates))
    ahead = semiring.propagate(np.where(filtered <= carried.ABSENT, -np.inf, filtered).T[None])
    return np.where(continues, ahead[0], log_initial)


def predicted(model: MarkovModel, parameters: Parameters, steps: Rows, results: RowResults) -> Array:
    """[K, n] the states' probabilities given the earlier steps, from those given each step too."""
    filtered = results.filtered_probabilities
    assert filtered is not None
    semiring = ScaledSumProduct.of(log_transitions(model, parameters, steps.covariates))
    ahead = np.roll(semiring.propagate(np.ascontiguousarray(filtered.T)[None])[0], 1, axis=1)
    ahead[:, steps.first_rows] = np.exp(log_entering(model, parameters, steps))
    return ahead


def smoothed(model: MarkovModel, parameters: Parameters, steps: Rows) -> Array:
    """[K, n] each state's probability given the whole sequence."""
    return _states(model, parameters, steps, path=False).class_probabilities.T


def filtered(model: MarkovModel, parameters: Parameters, steps: Rows) -> Array:
    """[n, K] each state's probability given the steps so far."""
    probabilities = _states(model, parameters, steps, path=False).filtered_probabilities
    assert probabilities is not None
    return probabilities


def _states(model: MarkovModel, parameters: Parameters, steps: Rows, path: bool) -> RowResults:
    block = model.pack_steps(steps)
    emitting = model.prepare_rows(parameters)
    sequences = block.chain.sequences
    cache = cache_for(model.emission, emitting, block.chain, block.emitted)
    log_densities, log_maxima = cache.densities(LogSumProduct, log_entering(model, parameters, steps)[None])
    del cache
    logs, _ = model.transitions.along_chain(model.transitions.own(parameters), block.leaving)
    # A row whose density overflows must not take the others with it, so that the refusal can name it.
    broken = ~np.isfinite(log_maxima[0])
    log_densities[..., broken] = 0
    labels = paths.viterbi(MaxProduct(logs), log_densities, sequences) if path else None
    found = infer_states(LogSumProduct(logs), log_densities, sequences)
    del log_densities
    found.smoothed[:, broken] = np.nan
    last = found.log_filtered[:, sequences.last_index].T
    if broken.any():
        last[np.logical_or.reduceat(sequences.in_row_order(broken), steps.first_rows)] = np.nan
    final = final_states(model, last, steps, sequences.rows[sequences.last_index])
    filtered = np.exp(found.log_filtered, out=found.log_filtered)
    return RowResults(
        label=labels,
        probabilities=sequences.in_row_order(found.smoothed.T),
        filtered_probabilities=sequences.in_row_order(filtered.T),
        log_density=sequences.in_row_order(found.log_density + log_maxima[0]),
        carried=final,
    )


def final_states(model: MarkovModel, log_filtered: Array, steps: Rows, last_rows: Array) -> Fields:
    """What the chain hands on from each sequence's last step."""
    final = {carried.LOG_FILTERED: np.maximum(log_filtered, carried.ABSENT)}
    if count := len(model.transitions.covariates):
        assert steps.covariates is not None
        final[carried.COVARIATES] = carried.store(steps.covariates[:count, last_rows].T)
    return final


def infer(model: MarkovModel, parameters: Parameters, rows: Rows) -> RowResults:
    steps = model.lags.steps(rows)
    return of_rows(model, parameters, rows, steps, _states(model, parameters, steps.rows, path=True))


def infer_each(model: MarkovModel, parameters: Parameters, rows: Rows) -> RowResults | None:
    """For a chain without covariates. One step is a mixture, whose weights follow from the state before it."""
    steps = model.lags.steps(rows).rows
    lacks_lag = np.isnan(steps.values).any(axis=0)
    steps = replace(steps, values=np.nan_to_num(steps.values), lengths=None)
    if (log_densities := model.scores_of_each(parameters, steps)) is None:
        return None
    log_densities[lacks_lag] = np.nan
    before = steps.carried[carried.LOG_FILTERED]
    before = np.where(before <= carried.ABSENT, -np.inf, before)
    ahead = np.logaddexp.reduce(before[..., None] + np.log(parameters["transitions"]), axis=1)
    entering = np.where(np.isnan(before), np.log(parameters["initial"]), ahead)
    log_joints = entering + log_densities
    found = RowResults.of_log_joints(log_joints)
    final = {carried.LOG_FILTERED: np.maximum(log_joints - found.log_density[:, None], carried.ABSENT)}
    found = replace(
        found, filtered_probabilities=found.probabilities, carried=final | model.lags.carried_after(rows)
    )
    return model.with_means_of_each(parameters, steps, np.exp(entering), found)


def of_rows(
    model: MarkovModel, parameters: Parameters, rows: Rows, steps: Steps, results: RowResults
) -> RowResults:
    """From the steps' results. A row that is conditioned on shows the states of the first row that is not."""
    if isinstance(model.emission, Regression):
        ahead = predicted(model, parameters, steps.rows, results)
        results = model.emission.predict(parameters, model.emission.pack(steps.rows), ahead, results)
    results = results.select(steps.step_of)
    if len(steps.conditioned):
        assert results.mean is not None and results.filtered_probabilities is not None
        results.log_density[steps.conditioned] = results.mean[steps.conditioned] = np.nan
        sequences = np.searchsorted(rows.first_rows, steps.conditioned, side="right") - 1
        entering = np.exp(log_entering(model, parameters, steps.rows))
        results.filtered_probabilities[steps.conditioned] = entering.T[sequences]
    return replace(results, carried=results.carried | model.lags.carried_after(rows))


def after_gap(model: MarkovModel, parameters: Parameters, states: Fields, n_steps: Array) -> Fields:
    """After p + 1 empty rows no lag or covariate is left, so the other steps are a power of one matrix."""
    lengths = np.minimum(n_steps, model.lags.order + 1)
    n_rows = lengths.sum()
    covariates = None
    if carried.COVARIATES in states:
        is_constant = [variable.name in model.constants for variable in model.transitions.covariates]
        covariates = np.where(is_constant, carried.restore(states[carried.COVARIATES]), np.nan).T
    empty = Rows(
        np.full((len(model.variables), n_rows), np.nan),
        np.ones(n_rows),
        lengths=lengths,
        carried=states,
        covariates=None if covariates is None else covariates.repeat(lengths, axis=1),
    )
    states = infer(model, parameters, empty).carried
    n_left = n_steps - lengths
    if carried.N_MISSING in states:
        states[carried.N_MISSING] = states[carried.N_MISSING] + n_left[:, None]

    k = model.n_components
    power = np.exp(log_transitions(model, parameters, covariates)).reshape(k, k, -1).transpose(2, 0, 1)
    probabilities = np.exp(states[carried.LOG_FILTERED])
    while n_left.any():
        probabilities = np.where(n_left[:, None] % 2, np.vecmat(probabilities, power), probabilities)
        power = power @ power
        power /= power.sum(axis=-1, keepdims=True)
        n_left = n_left // 2
    return states | {carried.LOG_FILTERED: np.maximum(np.log(probabilities), carried.ABSENT)}


def one_step_means(model: MarkovModel, parameters: Parameters, rows: Rows, results: RowResults) -> Array:
    if results.mean is not None:  # of a response, which is the last variable
        return np.vstack([np.full_like(rows.values[:-1], np.nan), results.mean - model.variables[-1].centre])
    return model.component_means(parameters).T @ predicted(model, parameters, rows, results)


def impute(model: MarkovModel, parameters: Parameters, rows: Rows) -> Array:
    steps = model.lags.steps(rows)
    block = model.emission.pack(steps.rows)
    posterior = smoothed(model, parameters, steps.rows)
    return model.lags.without_lags(model.emission.impute(parameters, block, posterior))[:, steps.step_of]
