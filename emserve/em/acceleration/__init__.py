"""Extrapolations along EM's path. `safeguard` has their one interface, and the guard that keeps the bound."""
