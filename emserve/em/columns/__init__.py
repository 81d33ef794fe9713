"""Columns that are independent given the component, each with a distribution of its own."""
