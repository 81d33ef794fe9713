"""Mixtures of Student-t distributions."""
