import numpy as np

from emserve.numerics.arrays import draw
from tests.families.case import Case, with_missing


def votes(rng, n_items=200, per_item=6, skills=(0.75, 0.3, 0.6, 0.45, 0.65)):
    """Some raters see an item twice, and some never. The rows are shuffled."""
    truth = rng.choice(3, n_items, p=[0.5, 0.3, 0.2])
    item = rng.permutation(np.arange(n_items).repeat(per_item))
    rater = rng.integers(len(skills), size=len(item))
    skill = np.asarray(skills)[rater, None]
    vote = draw(skill * np.eye(3)[truth[item]] + (1 - skill) / 3, rng)
    names = np.array(list("abc"))
    gold = np.where((item % 4 == 0) & (rater < 3), names[truth[item]], None)
    return {"item": item, "rater": np.char.add("r", rater.astype(str)), "vote": names[vote], "gold": gold}


def gappy_votes(rng):
    return with_missing(rng, votes(rng), share=0.1, names=["rater", "vote"])


def shared_votes(rng, n_items=200):
    """Two judges vote on an opinion of their own, and three people on the truth. A fifth of the votes are blank."""
    truth = rng.random(n_items) < 0.4
    opinion = truth ^ (rng.random(n_items) < 0.2)
    cast = np.stack([opinion, opinion, truth, truth, truth]) ^ (rng.random((5, n_items)) < 0.15)
    rater, item = np.indices(cast.shape).reshape(2, -1)
    columns = {
        "item": item,
        "rater": np.char.add("r", rater.astype(str)),
        "vote": np.where(cast.ravel(), "b", "a"),
    }
    return with_missing(rng, columns, share=0.2, names=["vote"])


MODEL = {"family": "dawid_skene", "item_column": "item", "rater_column": "rater", "vote_column": "vote"}


def sample_with_gold(fitted, n):
    """The first item's gold answer is its first vote, which many items outweigh."""
    sample = fitted.model.sample(n, seed=1).to_pydict()
    return sample | {"gold": [sample["vote"][0], *[None] * (n - 1)]}


CASES = [
    Case(
        "dawid_skene_gold",
        MODEL | {"label_column": "gold"},
        votes,
        simulate=sample_with_gold,
        recovery_rows=30_000,
    ),
    Case("dawid_skene", MODEL, votes, recovery_rows=100_000, recovery_tolerance=0.04),
    Case("dawid_skene_missing", MODEL, gappy_votes, recovery_rows=100_000, recovery_tolerance=0.04),
    Case("dawid_skene_sets", MODEL | {"dependent_raters": [["r1", "r0"]]}, shared_votes),
]
