"""Customer segments behind an alias, refitted every night. Start a service first: `emserve up`.

The app only knows the name `segments`. Each refit starts from the fit before it, so a segment keeps
its number even when it outgrows another.
"""

import numpy as np

import emserve

ALIAS = "segments"
COLUMNS = ["basket", "days_between"]
MODEL = {"columns": COLUMNS, "n_components": 3, "transforms": dict.fromkeys(COLUMNS, "log")}


def simulated_customers(shares: list[float], seed: int, n: int = 3000) -> dict[str, np.ndarray]:
    """Stands in for a database query: weekly shoppers, daily small ones, and monthly bulk buyers."""
    random = np.random.default_rng(seed)
    kind = random.choice(3, n, p=shares)
    return {
        "customer_id": np.arange(n),
        "basket": random.lognormal(np.log([60, 12, 240])[kind], 0.25).round(2),
        "days_between": random.lognormal(np.log([7, 2, 30])[kind], 0.2).round(1),
    }


def nightly_job(client: emserve.Client, customers: dict[str, np.ndarray]) -> None:
    options = {"init": {"fit_id": ALIAS}} if ALIAS in client.aliases() else {}
    fit = client.fit(customers, MODEL, options, name=ALIAS)
    if any(warning.code in ("components_moved", "not_converged") for warning in fit.warnings):
        raise SystemExit(f"The alias stays where it was. Look at the new fit first: {fit.url}")
    client.set_alias(ALIAS, fit)
    for segment in fit.summary()["components"]:
        typical = segment["typical"]
        print(
            f"  segment {segment['component']}: {segment['share']:.0%} of customers, "
            f"spending {typical['basket']:.0f} every {typical['days_between']:.0f} days"
        )


with emserve.Client() as client:
    segments = client.model(ALIAS)  # the app's handle, which follows the alias
    for night, shares in enumerate([[0.6, 0.3, 0.1], [0.3, 0.2, 0.5]], start=1):
        print(f"Night {night}")
        nightly_job(client, simulated_customers(shares, seed=night))
        answer = segments.predict([{"basket": 250, "days_between": 28}])
        print(f"  a bulk buyer is in segment {answer['label'][0]}, says {answer.fit_id}")
