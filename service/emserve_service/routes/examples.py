"""One small table behind the examples at /docs, so that each works on the fit made by the one before."""

COLUMNS = ["eruptions", "waiting"]
# The first rows of the Old Faithful data that ships in emserve/data.
ROWS = [
    [3.6, 79], [1.8, 54], [3.333, 74], [2.283, 62], [4.533, 85], [2.883, 55], [4.7, 88], [3.6, 85],
    [1.95, 51], [4.35, 85], [1.833, 54], [3.917, 84], [4.2, 78], [1.75, 47], [4.7, 83], [2.167, 52],
]  # fmt: skip

CSV = ",".join(COLUMNS) + "".join(f"\n{eruptions},{waiting}" for eruptions, waiting in ROWS)
FIT = {"name": "geyser", "data": {"columns": COLUMNS, "rows": ROWS}, "model": {"n_components": 2}}
PREDICT = {"data": {"rows": [{"eruptions": 3.1, "waiting": 70}]}}
IMPUTE = {"data": {"rows": [{"eruptions": 2.0, "waiting": None}, {"eruptions": None, "waiting": 80}]}}
