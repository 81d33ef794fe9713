"""Mixtures of linear, Poisson and logistic regressions."""
