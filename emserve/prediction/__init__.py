"""A fitted model, applied to any table."""
