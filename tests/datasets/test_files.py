"""A table's file, however it was saved, gives the clean file's dataset or names its problem."""

import datetime
from pathlib import Path

import pytest
from helpers import call

import rl_toolkit as rl
from rl_toolkit.datasets.dataset import episodes_of

for module in "clevercsv", "dateutil", "python_calamine":
    pytest.importorskip(module)

CLEAN = """\
shop,day,stock,open,région,zip,price,profit
1,2026-01-02,1.5,true,sud,007,9.5,10.25
2,2026-01-02,2,false,Genève,012,20,-3
1,2026-01-13,3.25,true,sud,007,20,1200.5
2,2026-02-01,4,true,Genève,012,9.5,0
1,2026-02-01,0,false,sud,007,9.5,7
"""
ROLES = {"obs": ["stock", "open", "région", "zip"], "action": "price", "reward": "profit"}
ROLES |= {"episode": "shop", "time": "day", "terminated": True}
HEADER, *LINES = CLEAN.splitlines()
GERMAN = CLEAN.replace(",", ";").replace(".", ",").replace("1200,5", "1.200,5")


def read(text, saved_as="utf-8", **options):
    Path("log.csv").write_bytes(text.encode(saved_as))
    return rl.Dataset.from_table("log.csv", **ROLES | options)


def assert_is_clean(data):
    assert episodes_of(data).digest == episodes_of(read(CLEAN)).digest


def test_the_clean_file():
    data = read(CLEAN)
    assert data.obs["numbers"].tolist() == [[1.5, 1], [3.25, 1], [0, 0], [2, 0], [4, 1]]
    assert data.returns.tolist() == [1217.75, -3]
    assert data.summary().splitlines() == [
        "5 steps in 2 episodes, of which 2 terminated. The mean return is 607.38.",
        "obs 'stock': numbers from 0 to 4",
        "obs 'open': 'false' as 0 and 'true' as 1",
        "obs 'région': 2 labels: 'Genève', 'sud'",
        "obs 'zip': 2 labels: '007', '012'",
        "action 'price': 2 labels: 9.5, 20.0",
        "reward 'profit': numbers from -3 to 1200.5",
        "episode 'shop': 2 ids",
        "time 'day': dates or times, which order the rows",
    ]


WAYS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", ", "),
    "Windows": CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "quotes": "\n".join('"' + x.replace(",", '","') + '"' for x in CLEAN.splitlines()),
    "title": "Shops, by day\n\nsep=,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n2", "\n\n,,,,,,,\n2") + "\n \n",
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "capitals": CLEAN.replace(HEADER, HEADER.upper()).replace("true", "TRUE"),
    "day first": CLEAN.replace("2026-01-02", "02/01/2026")
    .replace("2026-01-13", "13/01/2026")
    .replace("2026-02-01", "01/02/2026"),
    "newest first": "\n".join([HEADER, *LINES[::-1]]),
}


@pytest.mark.parametrize("way", WAYS)
def test_other_ways_to_save_it(way, caplog):
    assert_is_clean(read(WAYS[way]))
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_unicode_needs_no_option(encoding):
    assert_is_clean(read(CLEAN, encoding))


def test_decimal_commas_that_leave_no_doubt_need_no_option(caplog):
    assert_is_clean(read(GERMAN))
    assert "read as decimal marks" in caplog.text


def test_an_ambiguous_file_names_the_option_that_reads_it():
    with pytest.raises(rl.FileError, match="Set `encoding`"):
        read(CLEAN, "cp1252")
    with pytest.raises(rl.InputError, match=r"(?s)4 problems.*'stock', line 2.*Set `decimal`"):
        read(GERMAN.replace("3,25", "3.250"))
    with pytest.raises(rl.InputError, match="Set `decimal`"):
        read(CLEAN.replace(",", ";").replace(".25", "").replace("00.", ".").replace(".5", ",500"))
    with pytest.raises(rl.InputError, match=r"line 2, has a point .* Set `decimal`"):
        read(CLEAN.replace(",", ";").replace("10.25", "1.025").replace("1200.5", "12"))
    assert_is_clean(read(GERMAN, "cp1252", decimal=",", encoding="cp1252"))


def test_all_problems_are_reported_by_column_and_line():
    text = "Title\n\n" + CLEAN.replace("3.25", "").replace(",-3", ",n/a").replace("price", "prize")
    text = text.replace("1.5,true,sud", '1.5,true,"s\nud"').replace(",7\n", ",7,5\n")
    with pytest.raises(rl.InputError) as caught:
        read(text)
    assert str(caught.value).splitlines()[1:] == [
        "- There is no column 'price' in line 3 of 'log.csv'; did you mean `prize`? It has 'shop', "
        "'day', 'stock', 'open', 'région', 'zip', 'prize', 'profit'.",
        "- These lines have more cells than the header's 8: 9. A cell that holds the separator "
        "must be in double quotes.",
        "- Column 'stock', line 7, has no value: ''.",
        "- Column 'profit', line 6, is not a number: 'n/a'.",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        ("a,b\n1,2\n", "There is no column 'stock'.* It has 'a', 'b'"),
        (CLEAN.replace("zip", "Stock").replace("stock", "STOCK"), "2 columns named 'stock'"),
        (CLEAN.replace("1.5", "$1.50").replace("3.25", "$3.25"), "not a plain number"),
        (CLEAN.replace("Genève,012,20", '"Genève,012,20'), "line 3"),
    ],
)
def test_a_file_that_cannot_be_read(text, message):
    with pytest.raises(rl.InputError, match=message):
        read(text)


def typed_rows():
    kinds = int, datetime.date.fromisoformat, float, "true".__eq__, str, str, float, float
    return [[kind(x) for kind, x in zip(kinds, line.split(","), strict=True)] for line in LINES]


def test_excel(caplog):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Read me first"])
    for name in "Log", "Copy":
        sheet = book.create_sheet(name)
        for row in [], ["Shops"], HEADER.split(","), *typed_rows():
            sheet.append([None, *row])
    book.save("log.xlsx")
    for decimal in None, ",":
        assert_is_clean(rl.Dataset.from_table("log.xlsx", **ROLES, decimal=decimal))
    assert "Only the sheet 'Log' is read, though the columns are also in 'Copy'" in caplog.text
    book["Log"]["D5"] = None
    book.save("log.xlsx")
    with pytest.raises(rl.InputError, match="'stock', line 5, has no value"):
        rl.Dataset.from_table("log.xlsx", **ROLES)


def test_parquet():
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = dict(zip(HEADER.upper().split(","), zip(*typed_rows(), strict=True), strict=True))
    parquet.write_table(arrow.table({k: list(x) for k, x in columns.items()}), "log.parquet")
    assert_is_clean(rl.Dataset.from_table(Path("log.parquet"), **ROLES))


@pytest.mark.parametrize("name", ["log.xlsx", "log.parquet", "log.json"])
def test_a_file_of_another_kind(name):
    Path(name).write_text(CLEAN, "utf-8")
    with pytest.raises(rl.FileError, match=name):
        rl.Dataset.from_table(name, **ROLES)


def test_the_command(capsys):
    Path("in.csv").write_text(GERMAN, "utf-8")
    flags = "--obs stock,open région zip --action price --reward profit --episode shop --time day"
    flags += " --terminated --decimal , --out log.safetensors"
    result = call(capsys, "dataset", "in.csv", *flags.split())
    data = rl.Dataset.load("log.safetensors")
    assert (result["steps"], result["summary"]) == (5, data.summary())
    assert_is_clean(data)
