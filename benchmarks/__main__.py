"""Runs the named benchmarks, or all but the long ones. They need the machine to themselves."""

import importlib
import sys

from benchmarks.report import missed

USUAL = [
    "gaussian",
    "search",
    "default_request",
    "default_model",
    "latent_class",
    "covariates",
    "constraints",
    "hmm",
    "state_space",
    "groups",
    "fleets",
    "forecasts",
    "alarms",
    "standard_errors",
    "likelihood_ratio",
    "imputation",
    "production",
    "updates",
    "load",
    "parts",
    "large_requests",
    "light_client",
    "dashboard",
]
LONG = ["optima", "search_rules", "scaling", "coverage"]

names = sys.argv[1:] or USUAL
if unknown := set(names) - {*USUAL, *LONG}:
    sys.exit(f"No benchmark is named {', '.join(sorted(unknown))}. There are: {', '.join(USUAL + LONG)}.")
for name in names:
    print(f"\n{name}", flush=True)
    importlib.import_module(f"benchmarks.{name}").main()
sys.exit(f"\nTargets missed: {len(missed)}" if missed else 0)
