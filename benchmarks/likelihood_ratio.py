"""The bootstrap likelihood-ratio test: how often it rejects a true size, and its time beside mclust's."""

import shutil
import subprocess
from importlib.resources import files

import numpy as np

import emserve
from benchmarks.report import report
from benchmarks.timing import REPEATS, seconds

DATA_SETS, REPLICATES = 200, 19  # with 19, p ≤ 0.05 is a test of exactly that level
FAITHFUL = str(files("emserve") / "data/faithful.csv")
# At level 1 it never stops early, so it makes the same three tests.
MCLUST = (
    "suppressMessages(library(mclust)); set.seed(1); x <- read.csv(commandArgs(TRUE)[1]); "
    'test <- function() mclustBootstrapLRT(x, "EEE", nboot = 99, level = 1, maxG = 3, verbose = FALSE); '
    f'cat(median(replicate({REPEATS}, system.time(test())[["elapsed"]])))'
)


def size(n_data_sets=DATA_SETS):
    """One component is true, and two are tested against it."""
    rejected = []
    for seed in range(n_data_sets):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(100, 1))
        options = {"likelihood_ratio_test": REPLICATES, "seed": seed, "n_starts": 24}
        fit = emserve.fit(x, {"n_components": 2, "covariance": "tied"}, options, progress=False)
        rejected.append(fit.result["likelihood_ratio_test"]["p_value"] <= 0.05)
    share = np.mean(rejected)
    report(
        f"A true size rejected at 5%, in {n_data_sets} data sets",
        f"{share:.1%}",
        "2–8%",
        0.02 <= share <= 0.08,
    )


def speed():
    if not shutil.which("Rscript"):
        print("skipped: the comparison needs Rscript with mclust (Debian's r-cran-mclust)")
        return
    model = {"n_components": [1, 2, 3, 4], "covariance": "EEE"}

    def fit(seed):
        return emserve.fit(FAITHFUL, model, {"likelihood_ratio_test": 99, "seed": seed}, progress=False)

    ours = np.median([seconds(lambda seed=seed: fit(seed)) for seed in range(REPEATS)])
    theirs = float(
        subprocess.run(["Rscript", "-e", MCLUST, FAITHFUL], capture_output=True, text=True, check=True).stdout
    )
    figure = f"{ours / theirs:.1f}× ({ours:.1f} / {theirs:.1f} s)"
    report(
        "Old Faithful, K = 1 to 4, 99 replicates: time over mclustBootstrapLRT's",
        figure,
        "≤ 8×",
        ours <= 8 * theirs,
    )


def main():
    speed()
    size()
