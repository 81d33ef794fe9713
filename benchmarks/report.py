"""One line for each figure, beside its target."""

missed: list[str] = []


def report(measure, figure, target, met):
    print(f"{'ok  ' if met else 'MISS'}  {measure:<72} {figure:>24}   target {target}", flush=True)
    if not met:
        missed.append(measure)
