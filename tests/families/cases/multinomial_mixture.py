import numpy as np

from tests.families.case import Case, with_missing

TOPICS = np.array([[0.4, 0.3, 0.1, 0.1, 0.05, 0.05], [0.1, 0.2, 0.1, 0.1, 0.3, 0.2]])


def documents(rng, n=200):
    """The counts [n, words] of documents of very different lengths, and their topics."""
    topics = (rng.random(n) < 0.35).astype(int)
    return rng.multinomial(rng.lognormal(3, 0.8, n).astype(int) + 1, TOPICS[topics]), topics


def gappy_documents(rng):
    return with_missing(rng, dict(zip("abcdef", documents(rng)[0].T, strict=True)))


MODEL = {"family": "multinomial_mixture", "n_components": 2}

CASES = [Case("multinomial_missing", MODEL, gappy_documents, recovery_rows=5_000, recovery_tolerance=0.02)]
