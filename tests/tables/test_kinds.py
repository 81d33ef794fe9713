"""A column's kind, from what its file declares, its cells and its name."""

import io
import struct
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest

from emserve.tables.columns import Column
from emserve.tables.datasets import open_dataset
from emserve.tables.table import MemoryTable

LIKERT = ["Strongly disagree", "Disagree", "Neutral", "Agree", "Strongly agree"]
RNG = np.random.default_rng(0)
DAYS = pd.date_range("2018-01-01", periods=60)


def described(name, cells):
    return MemoryTable(pa.table({name: pa.array(cells)})).columns[0]


def spss(path, columns, **declared):
    pyreadstat.write_sav(pd.DataFrame(columns), path, **declared)
    return path.read_bytes()


CASES = {
    "grams": ("mass", RNG.integers(2700, 6300, 60), "measurement"),
    "ages from 0": ("age", RNG.integers(0, 30, 60), "measurement"),
    "visits": ("visits", RNG.negative_binomial(1, 0.15, 60), "count"),
    "few counts": ("children", [0] * 30 + [1] * 15 + [2] * 8 + [3, 3, 4, 6], "count"),
    "ratings": ("N1", RNG.integers(1, 6, 60), "ordinal"),
    "a flag": ("smoker", RNG.integers(0, 2, 60), "nominal"),
    "words": ("island", ["Biscoe", "Dream", "Torgersen"], "nominal"),
    "scores of games": ("score", ["2-1", "0-3", "1-1"], "nominal"),
    "bands in two units": ("tenure", ["1-6 months", "7-9 years"], "nominal"),
    "unix milliseconds": ("x", 1_741_000_000_000 + RNG.integers(0, 10**9, 60), "time"),
    "named unix seconds": ("createdAt", RNG.uniform(1.2e9, 1.7e9, 60), "time"),
    "unix seconds in steps": ("x", 1_500_000_000 + 3600 * np.arange(60), "time"),
    "a population": ("people", np.sort(RNG.integers(1.0e9, 1.4e9, 60)), "measurement"),
    "digits of dates": ("x", DAYS.strftime("%Y%m%d").astype(int), "time"),
    "prices of that size": ("x", RNG.integers(19_000_000, 21_000_000, 60), "measurement"),
    "years": ("Jahr", RNG.integers(1990, 2020, 60), "time"),
    "years in a row": ("x", np.arange(1950, 2010), "time"),
    "calories": ("kcal", RNG.integers(1850, 2090, 60), "measurement"),
    "hours a year": ("hours_per_year", RNG.integers(1850, 2090, 60), "measurement"),
    "survival times": ("time", RNG.integers(1000, 2000, 60), "measurement"),
    "telephones": ("Telefonnummer", RNG.integers(10**9, 10**10, 60), "identifier"),
    "accounts": ("acct_no", RNG.integers(10**6, 10**8, 60), "identifier"),
    "minutes on the phone": ("phone", RNG.integers(100, 900, 60), "measurement"),
    "balances": ("account_balance", RNG.integers(10**6, 10**8, 60), "measurement"),
    "ids": ("store_id", RNG.integers(1, 30, 60), "identifier"),
    "three levels named id": ("party_id", ["left", "centre", "right"] * 20, "nominal"),
    "seven answers named like an id": ("PID", RNG.integers(0, 7, 200), "ordinal"),
    "seven participants": ("PID", np.arange(7).repeat(RNG.integers(20, 30, 7)), "identifier"),
    "seven that take turns": ("PID", np.tile(np.arange(7), 30)[:-2], "identifier"),
    "seven with equally many rows": ("PID", RNG.permutation(np.arange(7).repeat(30)), "identifier"),
    "seven codes": ("party_id", RNG.integers(0, 7, 200), "nominal"),
    "seven words": ("party_id", RNG.choice([*LIKERT[:3], "left", "right", "green", "other"], 200), "nominal"),
    "seven long numbers": ("user", RNG.choice(RNG.integers(10**4, 10**5, 7), 200), "identifier"),
    "amounts of the size of Unix times": ("bytes_per_day", RNG.integers(6e8, 29e8, 60), "measurement"),
    "amounts of a span": ("sales_last_year", RNG.integers(6e8, 29e8, 60), "measurement"),
    "a clock of plain numbers": ("time_s", np.arange(60) / 10, "time"),
    "early years": ("time", np.arange(1790, 1980, 10), "time"),
    "an even dose": ("dose", np.arange(60) / 10, "measurement"),
    "sorted durations": ("time", np.sort(RNG.gamma(4, 8, 300).round()), "measurement"),
    "named in full": ("identifier", RNG.permutation(9000)[:60], "identifier"),
    "subjects in runs": ("x", np.repeat(np.arange(301, 321), 3), "identifier"),
}


@pytest.mark.parametrize(("name", "cells", "kind"), CASES.values(), ids=CASES)
def test_the_cells_and_the_name_give_the_kind(name, cells, kind):
    assert described(name, cells).kind == kind


def test_numbers_with_a_countrys_prefix_are_identifiers_whatever_their_name(upload):
    cells = [f"+{number}" for number in RNG.integers(10**10, 10**12, 12)]
    uploaded = upload("a,x\n" + "".join(f"{row % 5}.5,{cell}\n" for row, cell in enumerate(cells)))
    assert (uploaded.columns["x"].kind, uploaded.cells["x"]) == ("identifier", cells)


@pytest.mark.parametrize(
    "levels",
    [
        LIKERT,
        ["Incorrect", "Correct"],
        ["WRONG", "RIGHT"],
        ["never", "sometimes", "often", "always"],
        ["Not at all important", "Slightly important", "Very important"],
        ["1 - Poor", "2 - So-so", "3 - Fine", "10 - Superb"],
        ["Under 18", "18-24", "25-99", "100+"],
    ],
    ids=lambda levels: levels[0],
)
def test_the_levels_of_a_scale_are_in_its_order(levels):
    column = described("x", sorted(levels))
    assert (column.kind, column.levels) == ("ordinal", levels)


@pytest.mark.parametrize(
    ("cells", "levels"),
    [
        (["Biscoe", "BISCOE", "biscoe", "Biscoe.", "Ｂｉｓｃｏｅ", "Dream"], ["Biscoe", "Dream"]),
        (["no", "No", "NO", "yes", "Yes"], ["No", "Yes"]),
        (["AA", "Aa", "aa"], ["AA", "Aa", "aa"]),
        (["AABB", "AaBb", "aabb"], ["AABB", "AaBb", "aabb"]),
        (["y", "n", "?", "N/A", "CONSENT_REVOKED", "None"], ["None", "n", "y"]),
        (["low", "medium", "high", "Don't know"], ["low", "medium", "high"]),
        (["cat", "dog", "fish", "Don't know"], ["Don't know", "cat", "dog", "fish"]),
    ],
    ids=lambda cells: "/".join(cells[:2]),
)
def test_spellings_are_one_level_and_no_answer_is_none(cells, levels):
    column = described("x", cells)
    assert (column.levels, column.n_distinct) == (levels, len(levels))
    assert column.n_missing == len(cells) - len(levels) - len(column.other_spellings)


def test_words_for_no_answer_are_reported_and_can_be_kept(upload):
    content = "x,age\ny,31\n?,CONSENT_REVOKED\nn,40\n?,CONSENT_REVOKED\ny,CONSENT_REVOKED\n"
    uploaded = upload(content)
    assert (uploaded.columns["x"].read_as_missing, uploaded.types["age"]) == ({"?": 2}, "integer")
    assert set(uploaded.codes) == {"missing_values"}
    assert upload(content, default_missing=False).columns["x"].levels == ["?", "n", "y"]


@pytest.mark.parametrize(
    ("cells", "first"),
    [
        (["Déc 2022", "Nov 2022", "Août 2022", "Juil 2022", "Févr 2022"], date(2022, 12, 1)),
        (["3. März 2025", "4. Mai 2025", "1. Okt. 2025"], date(2025, 3, 3)),
        (["Mrz 21", "Apr 21", "Mai 21", "Okt 21"], date(2021, 3, 1)),
        (["3 de abril de 2025", "9 de enero de 2025"], date(2025, 4, 3)),
        (["5 декабря 2022 г.", "6 января 2023 г."], date(2022, 12, 5)),
        (["listopad 2022", "prosinec 2022"], date(2022, 11, 1)),
        (["listopad 2022", "studeni 2022"], date(2022, 10, 1)),
        (["2025. április 3.", "2025. május 4."], date(2025, 4, 3)),
        (["2022年12月3日", "2023年1月"], date(2022, 12, 3)),
        (["Set 10", "Set 11", "Set 12"], "Set 10"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_month_names_are_read_in_other_languages(upload, cells, first):
    uploaded = upload("x,y\n" + "".join(f"{cell},1.5\n" for cell in cells), header_row=1)
    assert uploaded.cells["x"][0] == first and None not in uploaded.cells["x"]


def test_parquet_keeps_the_categories_of_pandas(upload):
    frame = pd.DataFrame(
        {
            "size": pd.Categorical(["tall", "venti", "short"], ["short", "tall", "grande", "venti"], True),
            "region": pd.Categorical([3, 1, 2]),
        }
    )
    frame.to_parquet(file := io.BytesIO())
    size, region = upload(file.getvalue()).columns.values()
    assert (size.kind, size.levels) == ("ordinal", ["short", "tall", "venti"])
    assert (region.kind, region.holds_categories) == ("nominal", True)


def test_spss_declares_labels_orders_and_the_weight(upload, tmp_path):
    codes = [1.0, 2, 3, 1, 2, 3]
    labels = {
        "mood": {1: "schlecht", 2: "mittel", 3: "gut"},
        "region": {1: "South", 2: "North", 3: "East"},
        "ends": {1: "low", 3: "high"},
        "quiz": {1: "Correct", 2: "Incorrect"},
    }
    columns = dict.fromkeys(labels, codes) | {"quiz": [1, 2] * 3, "text": ["x" * 600] * 6, "w": codes}
    content = bytearray(
        spss(tmp_path / "a.sav", columns, variable_value_labels=labels, variable_measure={"mood": "ordinal"})
    )
    (n_records,) = struct.unpack_from("<i", content, 68)
    struct.pack_into("<i", content, 76, n_records)  # the last variable is the weight
    found = upload(bytes(content)).columns
    assert {name: (found[name].kind, found[name].levels) for name in labels} == {
        "mood": ("ordinal", ["schlecht", "mittel", "gut"]),
        "region": ("nominal", ["South", "North", "East"]),
        "ends": ("ordinal", ["1", "2", "3"]),
        "quiz": ("ordinal", ["Incorrect", "Correct"]),
    }
    assert [name for name, column in found.items() if column.declared.is_weight] == ["w"]


def test_a_data_set_stored_without_kinds_gets_them_from_its_files(upload, storage):
    rows = [f"{301 + row // 3},{['agree', 'AGREE', 'disagree', 'N/A'][row % 4]}" for row in range(60)]
    uploaded = upload("\n".join(["who,q", *rows]))
    who, _ = uploaded.columns.values()
    old = [
        Column(**who.model_dump(exclude={"kind"})),
        Column(name="q", type="text", n_distinct=4, levels=["AGREE", "N/A", "agree", "disagree"]),
    ]
    assert open_dataset(storage, "ds_0", 60, old).columns == list(uploaded.columns.values())
    assert (who.kind, uploaded.columns["q"].n_missing) == ("identifier", 15)
