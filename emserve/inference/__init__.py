"""Judging a fitted model: how sure its estimates are, how well it fits, and what its classes predict.

Nothing here knows how a fit is scheduled or stored.
"""
