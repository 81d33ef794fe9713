from benchmarks.soak import SETTINGS, soak


def test_a_short_soak_loses_and_changes_nothing(make_stack):
    stack = make_stack("postgres", **SETTINGS)
    report = soak(stack, stack.redis, n_fits=11, seed=0, seconds=180, n_rows=70_000)
    assert report.kills["worker"]
    assert report.passed, report
