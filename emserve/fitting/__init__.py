"""From a request and a table to a plan, from a plan to a fitted model, and from a model to predictions."""
