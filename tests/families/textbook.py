"""EM for a Gaussian mixture as a textbook writes it: row by row, with every term from its definition."""

import numpy as np
from scipy.special import logsumexp, xlogy
from scipy.stats import multivariate_normal


def log_joints(x, parameters):
    """[n, K] log p(observed cells, k)."""
    weights, means, covariances = parameters
    joints = np.tile(np.log(weights), (len(x), 1))
    for i, row in enumerate(x):
        seen = ~np.isnan(row)
        for k in range(len(weights)):
            if seen.any():
                joints[i, k] += multivariate_normal.logpdf(
                    row[seen], means[k][seen], covariances[k][np.ix_(seen, seen)]
                )
    return joints


def log_likelihood(x, parameters):
    return logsumexp(log_joints(x, parameters), axis=1).sum()


def completed(row, mean, covariance):
    """The mean and covariance of a row given its observed cells."""
    seen, lost = ~np.isnan(row), np.isnan(row)
    slope = covariance[np.ix_(lost, seen)] @ np.linalg.inv(covariance[np.ix_(seen, seen)])
    filled, spread = row.copy(), np.zeros_like(covariance)
    filled[lost] = mean[lost] + slope @ (row[seen] - mean[seen])
    spread[np.ix_(lost, lost)] = covariance[np.ix_(lost, lost)] - slope @ covariance[np.ix_(seen, lost)]
    return filled, spread


def iterate(x, parameters, structure):
    """One iteration: the new parameters, and the trace row. Missing cells need `full` or `tied`."""
    (n, d), n_components = x.shape, len(parameters[0])
    joints = log_joints(x, parameters)
    posterior = np.exp(joints - logsumexp(joints, axis=1, keepdims=True))
    pairs = [[completed(row, parameters[1][k], parameters[2][k]) for row in x] for k in range(n_components)]
    filled, spreads = (np.array([[pair[part] for pair in each] for each in pairs]) for part in (0, 1))

    sizes = posterior.sum(axis=0)
    means = np.einsum("ik,kid->kd", posterior, filled) / sizes[:, None]
    gaps = filled - means[:, None]
    scatters = np.einsum("ik,kia,kib->kab", posterior, gaps, gaps) + np.einsum(
        "ik,kiab->kab", posterior, spreads
    )
    covariances = {
        "full": scatters / sizes[:, None, None],
        "tied": np.array([scatters.sum(axis=0) / n] * n_components),
        "diag": scatters / sizes[:, None, None] * np.eye(d),
        "spherical": np.array(
            [np.trace(s) / d / size * np.eye(d) for s, size in zip(scatters, sizes, strict=True)]
        ),
    }[structure]
    new = (sizes / n, means, covariances)

    q, entropy, kl = 0.0, -xlogy(posterior, posterior).sum(), 0.0
    new_joints = log_joints(x, new)
    kl += (
        xlogy(posterior, posterior) - posterior * (new_joints - logsumexp(new_joints, axis=1, keepdims=True))
    ).sum()
    for i, k in np.ndindex(posterior.shape):
        at_mean = multivariate_normal.logpdf(filled[k, i], means[k], covariances[k])
        blur = np.trace(np.linalg.solve(covariances[k], spreads[k, i])) / 2
        q += posterior[i, k] * (np.log(sizes[k] / n) + at_mean - blur)
        if (lost := np.isnan(x[i])).any():
            before, block = spreads[k, i][np.ix_(lost, lost)], np.ix_(lost, lost)
            centre, after = completed(x[i], means[k], covariances[k])
            own = multivariate_normal(cov=before).entropy()
            cross = np.trace(np.linalg.solve(after[block], before)) / 2
            cross -= multivariate_normal.logpdf(filled[k, i][lost], centre[lost], after[block])
            entropy += posterior[i, k] * own
            kl += posterior[i, k] * (cross - own)
    row = {"expected_log_joint": q, "entropy": entropy, "elbo": q + entropy, "kl": kl}
    return new, {**row, "log_likelihood": logsumexp(new_joints, axis=1).sum()}
