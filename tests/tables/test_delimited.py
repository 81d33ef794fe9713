import gzip
from datetime import date

import pytest

from emserve.row_groups import ROW_GROUP_ROWS
from emserve.tables.options import ReadOptions

TABLE = {"town": ["Köln", "La Paz", "a, b"], "price": [1234.5, -0.25, 3.0], "n": [1, 20, 3]}
PLAIN = 'town,price,n\nKöln,1234.5,1\nLa Paz,-0.25,20\n"a, b",3,3\n'
SEMICOLONS = "town;price;n\nKöln;1.234,5;1\nLa Paz;-0,25;20\na, b;3;3\n"

SAVED = {
    "plain": PLAIN,
    "decimal commas": SEMICOLONS,
    "spaced thousands": SEMICOLONS.replace("1.234", "1\u202f234").replace("-", "−"),
    "thousands commas": PLAIN.replace("1234.5", '"1,234.5"'),
    "tabs": SEMICOLONS.replace(";", "\t"),
    "pipes": SEMICOLONS.replace(";", " | "),
    "aligned": ' town      price   n\n Köln     1234.5   1\n "La Paz"  -0.25  20 \n "a, b"        3   3\n',
    "padded": 'town , price, n\n Köln , 1234.5 , 1\nLa Paz, -0.25, 20\n "a, b", 3, 3\n',
    "bom": PLAIN.encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + PLAIN).encode("utf-16-be"),
    "cp1252": SEMICOLONS.encode("cp1252"),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "no last line end": PLAIN.rstrip(),
    "blank lines": "\n\n" + PLAIN.replace("\nLa", "\n\n  \nLa") + "\n\n",
    "empty rows and columns": ";;;;\n"
    + "".join(f";{line};\n" for line in SEMICOLONS.splitlines())
    + ";;;;\n",
    "trailing delimiter on data": PLAIN.replace("\n", ",\n").replace("n,\n", "n\n"),
    "title": "Prices, 2024\n" + PLAIN,
    "padded title": "Prices;;\n;;\n" + SEMICOLONS,
    "export details": "Rows,3\nExported,2024-01-02\n\n" + PLAIN,
    "excel's hint": "sep=;\n" + SEMICOLONS,
    "group names": ",money,count\n" + PLAIN,
    "units": PLAIN.replace("n\nK", "n\n,EUR,[1]\nK"),
    "total": PLAIN + ",,\nTotal,1237.25,24\n",
    "notes": PLAIN + "\nSource: a survey\nPrices are rounded, and may, in time, change, or not\n",
    "padded notes": PLAIN + "* provisional,,\nsee above,,\n",
    "a key after a gap": PLAIN + ",,\nKey,,\np,provisional,\n",
    "notes under a total": SEMICOLONS + 'Total;1.237,25;24\n____\n"Of 2024.\nRounded"\n',
    "remarks": '# free to use, "as is\n#\n' * 70 + PLAIN,
    "three header rows": PLAIN.replace(
        "n\nK", "n\nYour town,What did it cost?,How many?\n{id1},{id2},{id3}\nK"
    ),
    "a gap in the header": PLAIN.replace("n\nK", "n\nYour town,The cost,How many?\n\n{a},{b},{c}\nK"),
    "other remarks": "% free to use, as is\n// and so on\n" * 70 + PLAIN,
    "a logger's header": "TOA5,mast,CR1000,7,Std.32,CPU:a.CR1\n"
    + PLAIN.replace("n\nK", "n\nTS,euros,count\n,Avg,\nK"),
    "a table of details above": "lat,lon,height,zone\n52.5,13.4,38,GMT\n\n" + PLAIN,
    "a title of many cells": "Prices, by town, by shop, in euros, as paid\n" + PLAIN,
    "some trailing delimiters": PLAIN.replace(",20\n", ",20,,\n"),
    "gzip": gzip.compress(PLAIN.encode("utf-16")),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_one_table_however_it_was_saved(upload, content):
    assert upload(content, name="misleading.xlsx").cells == TABLE


@pytest.mark.parametrize(
    ("content", "cells"),
    [
        ("x\n1,5\n2,25\n", {"x": [1.5, 2.25]}),
        ("body mass\n1\n2\n", {"body mass": [1, 2]}),
        ("name\nAnn Lee\nBo Li\nCy Ng\n", {"name": ["Ann Lee", "Bo Li", "Cy Ng"]}),
        ("x\n1\n\n3\n\n", {"x": [1, None, 3]}),
        ("x\n1\n3\n\nSource: us\n", {"x": [1, 3]}),
        ("x\n1\n3\n#N/A\n***\n#DIV/0!\n", {"x": [1, 3, None, None, None]}),
        ("a,b\n1,2\n3,4\n,\nNA,NA\n", {"a": [1, 3, None, None], "b": [2, 4, None, None]}),
        ("```csv\na,b\n1,2\n3,4\n```\n", {"a": [1, 3], "b": [2, 4]}),
        ("x\nyes\nno\nNote: not asked\n", {"x": ["yes", "no", "Note: not asked"]}),
        ("a,b\nPeru,1\nChad,2\nCosta Rica,\n", {"a": ["Peru", "Chad", "Costa Rica"], "b": [1, 2, None]}),
        ("a,b\nQ: why,1\nQ: how,\n", {"a": ["Q: why", "Q: how"], "b": [1, None]}),
        ("a,b\n1,ok\n2,ok\n,I did not get it\n", {"a": [1, 2, None], "b": ["ok", "ok", "I did not get it"]}),
        ("a,b\n(20),(3.5)\n4,5\n6,7\n", {"a": [-20, 4, 6], "b": [-3.5, 5, 7]}),
        ("a,b\n(1),(2)\n4,5\n6,7\n", {"a": [4, 6], "b": [5, 7]}),
        ("a,b\n1,5\n", {"a": [1], "b": [5]}),
        ("Title\na,b\n1,5\n2,6\n", {"a": [1, 2], "b": [5, 6]}),
        ("1,5;2,5\n3,5;4,5\n", {"x0": [1.5, 3.5], "x1": [2.5, 4.5]}),
        ("NA,NA\n1,2\n3,4\n", {"x0": [None, 1, 3], "x1": [None, 2, 4]}),
        ("ann,1\nbo,2\n", {"x0": ["ann", "bo"], "x1": [1, 2]}),
        ("# a b\n1.5e+00 2.0e+00\n3.0e+00 4.5e+00\n", {"a": [1.5, 3], "b": [2, 4.5]}),
        ("0,1\n0.5,1.5\n2.5,3.5\n", {"0": [0.5, 2.5], "1": [1.5, 3.5]}),
        ("0,1\n1,1\n0,0\n", {"x0": [0, 1, 0], "x1": [1, 1, 0]}),
        ("land,2023,2024\nPeru,1,2\nChad,3,4\n", {"land": ["Peru", "Chad"], "2023": [1, 3], "2024": [2, 4]}),
        ("land,2024,2022\nPeru,1,2\nChad,3,4\n", {"land": ["Peru", "Chad"], "2024": [1, 3], "2022": [2, 4]}),
        ("2023,2024\n2020,2022\n2021,2025\n", {"x0": [2023, 2020, 2021], "x1": [2024, 2022, 2025]}),
        ("2024-W01,2024-W02\n1,2\n3,4\n", {"2024-W01": [1, 3], "2024-W02": [2, 4]}),
        ("1,2,3,4,5,6\n" + "7,7,7,7,7,7\n" * 2, {str(week): [7, 7] for week in range(1, 7)}),
        ("n,a,b\n,XY,XY\n1,2,3\n4,6,8\n", {"n": [1, 4], "a": [2, 6], "b": [3, 8]}),
        ("a,b\nYour age in years,Your height\n1,2\n3,4\n", {"a": [1, 3], "b": [2, 4]}),
        ("a,b\n1,2\n3,4\n架空の数値\n", {"a": [1, 3], "b": [2, 4]}),
        ("a,b\n1,2\n3,4\nQuelle: Amt, 2024\n", {"a": [1, 3], "b": [2, 4]}),
        ("a,b\n1,2\n3,4\noops,5\n", {"a": [1, 3, None], "b": [2, 4, 5]}),
        ("a,b\nAnn,1\nBo,2\nCy,3\n", {"a": ["Ann", "Bo", "Cy"], "b": [1, 2, 3]}),
        ("a,b\nw,5\nx,-2\ny,1\nz,4\n", {"a": list("wxyz"), "b": [5, -2, 1, 4]}),
        ("a,b\n1,2\n3,4\n4+,\n", {"a": [1, 3, None], "b": [2, 4, None]}),
        ("a,b\ncount,°C\n1,2\n3,4\n", {"a": [1, 3], "b": [2, 4]}),
        ("a,2024\n1,2\n3,4\n", {"a": [1, 3], "2024": [2, 4]}),
        ("a,b\nx,y\nz,w\n", {"a": ["x", "z"], "b": ["y", "w"]}),
        ("a,b\nx y;z,1\nu v;w,2\n", {"a": ["x y;z", "u v;w"], "b": [1, 2]}),
        ("x,none\n1,2\n3,4\n", {"x": [1, 3], "none": [2, 4]}),
        ("Na,K\n1,2\n3,4\n", {"Na": [1, 3], "K": [2, 4]}),
        ("Na\n1\n3\n", {"Na": [1, 3]}),
        ("mar_01,may 2\n1,2\n3,4\n", {"mar_01": [1, 3], "may 2": [2, 4]}),
        ("Survey of 2024\na\tb\tc\nx y\t\t1\nz\t2\t\n", {"a": ["x y", "z"], "b": [None, 2], "c": [1, None]}),
        ("day\n3 Jan 2025\n14 Jan 2025\n", {"day": [date(2025, 1, 3), date(2025, 1, 14)]}),
        ("PAR1,b\n1,2\n", {"PAR1": [1], "b": [2]}),
        ("[kg],[m]\n1,2\n", {"[kg]": [1], "[m]": [2]}),
        ('"a\nb",c\n"x\ny",2\n', {"a\nb": ["x\ny"], "c": [2]}),
        ("a,b\n,\n1,2\n,\n", {"a": [None, 1], "b": [None, 2]}),
        ("sex,size\nm,\nf,2\nm,4\n", {"sex": ["m", "f", "m"], "size": [None, 2, 4]}),
        ("a,b\n1,2\n,\n3,4\n", {"a": [1, None, 3], "b": [2, None, 4]}),
        ("a,b,c\n1,2,\n3,4,\n", {"a": [1, 3], "b": [2, 4], "c": [None, None]}),
        ("at time,n\n1 2,a\n3 4,b\n", {"at time": ["1 2", "3 4"], "n": ["a", "b"]}),
        ('1.5  2\t"a b"\n2.5  3\t"c d"\n', {"x0": [1.5, 2.5], "x1": [2, 3], "x2": ["a b", "c d"]}),
        (
            "1.5\t2\n2.5\t\t3\n3.5 4\n4.5\t5\n5.5\t6\n",
            {"x0": [1.5, 2.5, 3.5, 4.5, 5.5], "x1": [2, 3, 4, 5, 6]},
        ),
        (
            '"a","b","c","d"\nx,oops\ny,1\nz,2\nw,3\n',
            {"a": list("xyzw"), "b": [None, 1, 2, 3], "c": [None] * 4, "d": [None] * 4},
        ),
        ("# day wind\n# dy m/s\n1 2\n3 4\n", {"day": [1, 3], "wind": [2, 4]}),
        ("# from our own lab\n# a b c d\n1 2 3 4\n", {"a": [1], "b": [2], "c": [3], "d": [4]}),
        (
            "Title,CPI\nUnit,Index\nReleased,17-07-2024\nNotes,\n" + "1988 JAN,4\n" * 5,
            {"Title": [date(1988, 1, 1)] * 5, "CPI": [4] * 5},
        ),
        (
            "at,n\nTue Mar  5 01:00:00 CET 2024,1\nWed Mar 06 00:00:00 +0000 2024,2\nThu Mar 7 02:00:00 2024 +0200,3\n",
            {"at": [date(2024, 3, day) for day in (5, 6, 7)], "n": [1, 2, 3]},
        ),
        ("% a b\n1 2\n3 4\n", {"a": [1, 3], "b": [2, 4]}),
        ("% done,n\n1,2\n3,4\n", {"% done": [1, 3], "n": [2, 4]}),
        ("a,b,c\n1,--,..\n***,2,3\n4,5,6\n", {"a": [1, None, 4], "b": [None, 2, 5], "c": [None, 3, 6]}),
        (
            "Price,Close,High\nTicker,A,A\nDate,,\n7,1,2\n8,3,4\n9,5,6\n",
            {"Price": [7, 8, 9], "Close": [1, 3, 5], "High": [2, 4, 6]},
        ),
        (
            "ID,Rank,\n,1,2\n118001,2,1\n118002,1,2\n",
            {"ID": [118001, 118002], "Rank": [2, 1], "Rank - 2": [1, 2]},
        ),
        ("ID,Cycle?\n,Response\n1.18E+11,Yes\n1.18E+11,Yes\n", {"ID": [1.18e11] * 2, "Cycle?": ["Yes"] * 2}),
        ("at\tn\n1 2\t3\n4 5\t6\n", {"at": ["1 2", "4 5"], "n": [3, 6]}),
        (
            "TOA5,mast,CR1000,1\na,b,c,d\nTS,RN,C,%\n1,2,3,4\n5,6,7,8\n",
            {"a": [1, 5], "b": [2, 6], "c": [3, 7], "d": [4, 8]},
        ),
        ("a b\n1,5 2\n3,5 4\n", {"a": [1.5, 3.5], "b": [2, 4]}),
        (
            "# free to use\n# any time\n1 2 3 4\n5 6 7 8\n",
            {"x0": [1, 5], "x1": [2, 6], "x2": [3, 7], "x3": [4, 8]},
        ),
        ("#,name\n1,a\n2,b\n", {"#": [1, 2], "name": ["a", "b"]}),
        ("#ff0000,1\n#00ff00,2\n", {"x0": ["#ff0000", "#00ff00"], "x1": [1, 2]}),
        (
            '"a","b","c"\n"1","2"\n"3","4","x"\n"5","6"\n',
            {"a": [1, 3, 5], "b": [2, 4, 6], "c": [None, "x", None]},
        ),
        ("id,name\n,Ann\n2,Bo\n3,Cy\n4,Di\n", {"id": [None, 2, 3, 4], "name": ["Ann", "Bo", "Cy", "Di"]}),
        ('a,b\n1, "x, ""y"", z"\n', {"a": [1], "b": ['x, "y", z']}),
        ('size,n\n5" disk,1\n3" disk,2\n', {"size": ['5" disk', '3" disk'], "n": [1, 2]}),
    ],
)
def test_small_files_that_could_be_read_two_ways(upload, content, cells):
    assert upload(content).cells == cells


@pytest.mark.parametrize(
    "content",
    [
        '"","x","y"\n"Fiat",1.5,2\n"Audi",2.5,7\n',
        '"x" "y"\n"7" 1.5 2\n"9" 2.5 7\n',
        ",x,y\n10,1.5,2\n4,2.5,7\n",
    ],
)
def test_row_names_and_indexes_are_marked(upload, content):
    uploaded = upload(content)
    assert [name for name, column in uploaded.columns.items() if column.is_row_number] == ["index"]
    assert uploaded.cells | {"index": None} == {"index": None, "x": [1.5, 2.5], "y": [2, 7]}


def test_what_is_left_out_or_named_for_the_user_gets_a_warning(upload):
    assert upload(PLAIN).codes == []
    assert upload(SAVED["title"]).codes == ["rows_skipped"]
    assert upload(SAVED["units"]).codes == ["rows_skipped"]
    assert upload(SAVED["total"]).codes == ["rows_skipped"]
    assert upload(SAVED["notes"]).codes == upload(SAVED["a key after a gap"]).codes == ["rows_skipped"]
    assert upload(SAVED["notes under a total"]).codes == ["rows_skipped", "rows_skipped"]
    assert upload("a,b\n(20),1\n4,5\n").codes == ["number_unit"]
    assert upload("age\tticked\n20\t1,2\n30\t1,10\n").codes == ["decimal_comma"]
    assert upload("1,2\n,\n3,4\n").codes == ["header_guessed", "empty_rows"]


@pytest.mark.parametrize("n_rows", [5, 300])
@pytest.mark.parametrize("label", ["合计", "Summe", ""])
@pytest.mark.parametrize("mark", ".,")
def test_a_last_row_of_sums_is_a_total_in_any_language(upload, n_rows, label, mark):
    amounts = [(n * 37 % 101) / 7 for n in range(1, n_rows + 1)]
    rows = "".join(f"shop {n};{amount:.2f};0.5\n" for n, amount in enumerate(amounts))

    def ending_in(amount):
        return upload(f"shop;amount;rate\n{rows}{label};{amount:.2f};0.5\n".replace(".", mark))

    total, large = ending_in(sum(amounts)), ending_in(0.9 * sum(amounts))
    assert (total.table.n_rows, total.codes) == (n_rows, ["rows_skipped"])
    assert (large.table.n_rows, large.codes) == (n_rows + 1, [])


def test_a_first_row_that_recurs_gets_a_warning(upload):
    assert upload("w1\tp1\tspam\nw1\tp2\tfine\nw2\tp3\tspam\n").codes == ["header_guessed"]
    assert upload("w1\tp1\nw2\tp2\nw3\tp3\n").codes == ["header_guessed"]


@pytest.mark.parametrize("n_rows", [1, 2, 9])
@pytest.mark.parametrize(
    "answers", [["R_a", "Yes", "No"], ["R_a", 20, "No"], [7, 20, "No"], [7, 20, 3]], ids=str
)
def test_a_survey_has_three_header_rows_whatever_its_answers(upload, answers, n_rows):
    header = 'Id,Q1,Q2\nResponse ID,"How, then?",Why?\n' + ",".join(['"{""ImportId"":""QID""}"'] * 3)
    uploaded = upload("\n".join([header, *[",".join(map(str, answers))] * n_rows]))
    assert uploaded.cells == {
        name: [cell] * n_rows for name, cell in zip(["Id", "Q1", "Q2"], answers, strict=True)
    }


@pytest.mark.parametrize("options", [{}, {"header_row": "1-2"}])
def test_a_grid_question_names_its_choices(upload, options):
    rows = "".join(f"{100 + n},Yes,good,poor,good,{n},Red\n" for n in range(6))
    uploaded = upload("ID,Cycle?,Rate,,,,\n,Response,Tea,Milk,Soup,Age,Red\n" + rows, **options)
    choices = [f"Rate - {choice}" for choice in ("Milk", "Soup", "Age", "Red")]
    assert (uploaded.table.names, uploaded.table.n_rows) == (["ID", "Cycle?", "Rate", *choices], 6)
    assert uploaded.columns["Rate"].other_names == ["Tea"]


@pytest.mark.parametrize("options", [{"header_row": "3-1"}, {"header_row": -1}, {"encoding": "rot13"}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match="1 validation error"):
        ReadOptions(**options)


def test_an_encoding_can_be_named(upload, refusal):
    content = "miasto,n\nŁódź,1\nŠťastná,2\n".encode("cp1250")
    assert upload(content, encoding="windows-1250").cells["miasto"] == ["Łódź", "Šťastná"]
    assert refusal(content, encoding="utf-8").field == "encoding"


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("výška stěny", "cp1250"),
        ("стоимость", "cp1251"),
        ("价格数量", "gbk"),
        ("Größe", "cp1252"),
        ("é", "utf-8"),
    ],
)
def test_the_data_set_says_which_encoding_was_detected(upload, name, encoding):
    content = f"{name},n\n" + "1.5,2\n" * 80
    uploaded = upload(content.encode(encoding))
    assert uploaded.table.names == [name, "n"]
    assert content.encode(encoding).decode(uploaded.encoding) == content
    assert uploaded.codes == ([] if encoding == "utf-8" else ["encoding_detected"])


def test_options_overrule_what_the_file_suggests(upload):
    assert upload("400,410\n1,2\n", header_row=1).cells == {"400": [1], "410": [2]}
    assert upload("a,b\nc,d\n", header_row=0).cells == {"x0": ["a", "c"], "x1": ["b", "d"]}
    assert upload("a;b;c\n\nd,e\n1,2\n", header_row=3).cells == {"d": [1], "e": [2]}
    assert upload("a:b\n1,5:2\n", delimiter=":").cells == {"a": [1.5], "b": [2]}
    assert upload("a,b\n1,2\n", delimiter="tab").cells == {"a,b": [1.2]}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_be_far_down(upload, encoding):
    content = "name,n\n" + "plain,1\n" * 20_000 + "Zoë €,2\n"
    assert upload(content.encode(encoding)).columns["name"].levels == ["Zoë €", "plain"]


@pytest.mark.parametrize("n_rows", [ROW_GROUP_ROWS - 1, ROW_GROUP_ROWS])
def test_notes_are_found_across_batches(upload, n_rows):
    uploaded = upload("a,b\n" + "1000,2.5\n" * n_rows + ",\nKey\np,provisional\n")
    assert (uploaded.table.n_rows, uploaded.codes) == (n_rows, ["rows_skipped"])


def test_a_late_irregular_line_neither_drops_nor_repeats_rows(upload):
    lines = [f"{n},{n}.5\n" for n in range(100_000)]
    lines[20_000:80_000:2] = [line.replace("\n", ",\n") for line in lines[20_000:80_000:2]]
    uploaded = upload("".join(["a,b\n", *lines[:5], "\n", *lines[5:90_000], "   \n", *lines[90_000:]]))
    assert uploaded.cells["a"] == list(range(100_000))


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        ("", "empty_file", "empty"),
        ("\n \n", "no_rows", "no rows"),
        ("a,b\n", "no_rows", "no rows"),
        ("a,b\n,\n", "no_rows", "no rows"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "ragged_row", "Line 3"),
        ("a,b\n1,2\n3,4,5\n", "ragged_row", "Line 3"),
        ("a,b\n1,2\n3\n", "ragged_row", "Line 3"),
        ("a,b\nx,2\ny,3\nz\n", "ragged_row", "Line 4"),
        ("a,b\n1,2\nNote: cut\n3,4\n5,6\n", "ragged_row", "Line 3"),
        ("a,b\n1,2\n3,4\nNote: cut\n5,6,7\n", "ragged_row", "Line 4"),
        ("a,b\n1\n3\n4,5\n", "ragged_row", "Line 2"),
        ("a,b,c\n1,2\n3,4\n5,6\n", "ragged_row", "Line 2"),
        ('a,b\n"x\ny",2\n\n3\n4,5\n6,7\n', "ragged_row", "Line 5"),
        ('a,b\n1,2\n"x,3\n4,5\n', "ragged_row", "Close the quote"),
        ('a,b\n1,w\n2,"x\n3,y\n', "unreadable_file", "never closed"),
        ("a,b\n1,2\n3\n4\n5\n", "ragged_row", "Line 3"),
        ("x,y\n1.5,2,3\n4.5,5,6\n", "ragged_row", "Line 2"),
        ("a,b,a\n1,2,3\n", "repeated_column", "Columns 1 and 3"),
        # The header holds a time, and every test process must derive the same id from it.
        (gzip.compress(PLAIN.encode(), mtime=0)[:-12], "unreadable_file", "gzip"),
        (bytes(range(256)) * 4, "unreadable_file", "not in a format"),
        (bytes(500), "unreadable_file", "not in a format"),
        ("<!DOCTYPE html>\n<p>Sign in</p>\n", "unreadable_file", "HTML"),
        ("a\né\n".encode() + b"x\n" * 70_000 + b"\xe9\n", "unreadable_file", "UTF-8"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_bad_files_are_refused_with_the_cause(refusal, content, code, words):
    error = refusal(content)
    assert (error.status, error.code) == (422, code)
    assert words in error.detail
