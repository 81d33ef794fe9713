"""What every family's request shares: its fields, and the choice and encoding of columns."""
