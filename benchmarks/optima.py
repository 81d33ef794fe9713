"""How often a default request reaches the best known optimum of each reference case, over 10 seeds."""

from collections import defaultdict

from benchmarks.report import report
from benchmarks.timing import running_service
from tests import reference

SEEDS = range(10)
WITHIN = 0.05


def main():
    if not reference.FOLDER.is_dir():
        print(f"skipped: {reference.ABSENT}")
        return
    cases = reference.all_cases()
    reached = defaultdict(list)
    with running_service(workers=2, threads=1) as stack:
        for case in cases:
            request = {
                "data": {"dataset_id": stack.upload(reference.FOLDER / case["file"])["id"]},
                "model": reference.model_of(case),
            }
            fits = [stack.submit({**request, "options": {**case["options"], "seed": seed}}) for seed in SEEDS]
            gaps = [-reference.shortfall(case, stack.wait(fit)["result"]) for fit in fits]
            group = case["model"]["family"] + ", with further fields" * case["file"].startswith("models/")
            reached[case["name"] if case["hard"] else group] += [gap > -WITHIN for gap in gaps]
            if max(gaps) > WITHIN or (min(gaps) < -WITHIN and not case["hard"]):
                print(f"      {case['name']}: from {min(gaps):+.2f} to {max(gaps):+.2f}")
    hard = {case["name"] for case in cases if case["hard"]}
    for name, hits in reached.items():
        figure = f"{sum(hits)} of {len(hits)}"
        report(
            f"{name} (hard)" if name in hard else name,
            figure,
            "none" if name in hard else "all",
            name in hard or all(hits),
        )
    for peer in ("peer_default_log_likelihood", "mclust_default_log_likelihood"):
        known = [case for case in cases if case.get(peer) is not None and "log_prior_kernel" not in case]
        hits = sum(case[peer] > case["log_likelihood"] - WITHIN for case in known)
        print(
            f"      {peer.removesuffix('_log_likelihood')}, as recorded with the cases: {hits} of {len(known)}"
        )
