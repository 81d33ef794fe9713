"""Files and JSON to typed columns, their storage, and tables written back out.

A file goes: `formats` (which reader) → `source` (raw cells) → `survey` (each column's type, from all rows)
→ `conversion` (typed cells, described by `profile`) → `stored` (Parquet in `storage`).
"""
