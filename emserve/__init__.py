"""Expectation-Maximization as a REST service."""
