"""Each family's request fields, and how they bind a table's columns to its mathematics."""
