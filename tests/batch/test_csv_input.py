"""CSV as people save it: the clean file's result, or a message that names the cause."""

import gzip
import lzma

import pytest
import tensorflow as tf

from tests import exports
from tests.formats.models import city_model
from tests.jobs import OK, R

QUOTED = 'id,note,x\na,"one\ntwo",1\nb,,2\nc,"say ""hi""",3'
SWALLOWING = 'id\tx\n"a\t1\nb\t2\nc\t3\nd"\t4\n'
ESCAPED = 'id,x\n"say \\"hi\\"",1\n'

CLEAN = {
    "columns in another order": "x,note,id\n1,hi,a\n2,ho,b\n3,hu,c",
    "byte-order mark": "\ufeff" + R,
    "crlf": R.replace("\n", "\r\n"),
    "lone cr": R.replace("\n", "\r"),
    "cr cr lf": R.replace("\n", "\r\r\n"),
    "utf-16": R.encode("utf-16"),
    "utf-16 with no mark": R.encode("utf-16-le"),
    "big-endian utf-16 with no mark": R.encode("utf-16-be"),
    "utf-32": R.encode("utf-32"),
    "tabs": R.replace(",", "\t"),
    "pipes": R.replace(",", "|"),
    "semicolons": "id;x\na;1,0\nb;2\nc;3,00\n",
    "excel's hint": "sep=;\n" + R.replace(",", ";"),
    "blank after each comma": "id, x\na, 1\nb, 2\nc, 3",
    "blank before quoted cells": 'x, id, note\n1, "a", "p, q"\n2, b, r\n3, "c", s',
    "all quoted": '"id","x"\n"a","1"\n"b","2"\n"c","3"\n',
    "quoted newlines": QUOTED,
    "an inch mark": 'id,note,x\na,5" nail,1\nb,,2\nc,,3',
    "a stray quote in an unused column": 'id,note,x\na,"Big" Al,1\nb,,2\nc,,3',
    "blank rows": "\nid,x\n\na,1\n,\n  \nb,2\nc,3\n\n\x1a",
    "a title": "Scores, by shop, 2026\n\n" + R,
    "a header in other spelling": " ID ,X\na,1\nb,2\nc,3",
    "a commented header": "# " + R,
    "delimiter after each row": "id,x\na,1,\nb,2,\nc,3,\n",
    "delimiter after the header": "id,x,\na,1\nb,2\nc,3\n",
    "numbers in other spelling": "id,x\na,+1\nb, 2.0 \nc,.3E1\n",
    "gzip": gzip.compress(R.encode()),
    "gzip in two members": gzip.compress(R[:9].encode()) + gzip.compress(R[9:].encode()),
    "xz": lzma.compress(R.encode()),
}


@pytest.mark.parametrize("content", CLEAN.values(), ids=CLEAN)
def test_file_gives_the_clean_result_even_in_splits_of_a_few_bytes(predict, content):
    result = predict(content, "--split-size", 6)
    assert (result.code, result.y) == (0, OK)
    assert all(list(row) == ["id", "y"] for row in result.rows)


def test_keys_are_text_exactly_as_written(predict):
    keys = ["00123", "1.10", "NA", "null", "9007199254740993", " é ", "\ufeffz"]
    result = predict("id,x\n" + "".join(f"{key},1\n" for key in keys), "--split-size", 4)
    assert [row["id"] for row in result.rows] == keys


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        ("id;x\na;1,5", [], {"a": 3}),
        ("id;x\na;1.234,5\nb;1.000", [], {"a": 2469, "b": 2000}),
        ("id;x\na;1.5\nb;1.250", [], {"a": 3, "b": 2.5}),
        ('id,x\na,"1,234.5"\nb,"1,000"', [], {"a": 2469, "b": 2000}),
        ("id;x\na;1,250", ["--decimal", ","], {"a": 2.5}),
        ("id;x\na;1,250", ["--decimal", "."], {"a": 2500}),
        ("a,1\nb,2\nc,3", ["--header-names", "id,x"], OK),
        ("k,v\na,1", ["--header-names", "id,x", "--skip-rows", 1], {"a": 2}),
        ("id x\na 1", ["--delimiter", " "], {"a": 2}),
        ("id,x\ncafé,1\nb,2".encode("cp1252"), ["--split-size", 5], {"café": 2, "b": 4}),
        ("id,x\nключ,1".encode("cp1251"), ["--encoding", "cp1251"], {"ключ": 2}),
        ('id\tx\n"Big" Al\t1', [], {'"Big" Al': 2}),
        ("id,x\n€5 “a” °C,1".encode("cp1252"), [], {"€5 “a” °C": 2}),
        ("id,x\nключ,1\n😊,2".encode("utf-16-le"), [], {"ключ": 2, "😊": 4}),
        ("id,x\n東京,1".encode("shift_jis"), ["--encoding", "shift_jis"], {"東京": 2}),
        (SWALLOWING, ["--quoting", "none"], {'"a': 2, "b": 4, "c": 6, 'd"': 8}),
        ('id,x\n"",1', ["--quoting", "none"], {'""': 2}),
        (ESCAPED, ["--quoting", "backslash"], {'say "hi"': 2}),
        ('id,x\n"5\\"",1\nC:\\d,2', ["--quoting", "backslash"], {'5"': 2, "C:\\d": 4}),
    ],
)
def test_file_or_flag_settles_how_values_are_read(predict, content, flags, expected):
    result = predict(content, *flags)
    assert (result.code, result.y) == (0, expected)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("id,z\na,1", ["'x'", "'id', 'z'"]),
        ("a,1\nb,2", ["--header-names"]),
        ("id;x\na;1.234", ["'1.234'", "--decimal"]),
        ('id,x\na,"1,234"', ["'1,234'", "--decimal"]),
        ("id,x\nключ,1".encode("cp1251"), ["--encoding"]),
        ("id,x\n東京,1\n大阪,2".encode("shift_jis"), ["--encoding"]),
        (b"\x89PNG\r\n", ["--input-format files"]),
        ("id,x,x\na,1,2", ["'x', 'x'"]),
        ("z,9,9\nid,x,w\na,1,1", ["--skip-rows"]),
        ('{"data": [{"id": "a", "x": 1}]}', ["'data'", "jq"]),
        (b"PK\x03\x04 and so on", ["Excel"]),
    ],
)
def test_ambiguous_file_is_refused_before_anything_is_written(predict, content, named):
    result = predict(content)
    assert result.code == 2
    assert [word for word in [*named, "in.csv"] if word not in result.stderr] == []
    assert not result.out.exists()


@pytest.mark.parametrize(
    ("content", "scored", "failed", "said"),
    [
        ("id,x\na,1\nb,two\nc,3", "ac", [("b", 3, "bad_value")], "'x' holds 'two'"),
        ("id,x\na,1\nb\nc,3,9", "a", [("b", 3, "bad_record"), ("c", 4, "bad_record")], "1 cells"),
        ("id,x\na,1\nid,x\nc,3", "ac", [("id", 3, "bad_record")], "repeats the header"),
        ("id,x\na,1\n,2", "a", [("", 3, "missing_key")], "'id'"),
        ("id,x\na,1\nb,\nc,NA", "a", [("b", 3, "missing_value"), ("c", 4, "missing_value")], "'x'"),
        ("id,x\na,1\nb,1e39", "a", [("b", 3, "bad_value")], "float32"),
        ('id,n,x\na,"never closed,1\nb,,2\nc,,3', "bc", [("a", 2, "bad_record")], "line 2"),
        ('id,n,x\na,"open,1\nb,"q",2\nc,,3', "bc", [("a", 2, "bad_record")], "line 2"),
        ('id,x\na,1\n"b" c,2', "a", [('"b" c', 3, "bad_record")], "closing quote"),
        ('id,n,x\na,"1\n\n2",1\n\nb,,z', "a", [("b", 6, "bad_value")], "'z'"),
        (b"id,n,x\na,\xc3\xa9\xc3\xa9,1\n\xff,,2", "a", [(None, 3, "bad_record")], "--encoding"),
    ],
)
@pytest.mark.parametrize("split_size", [5, 1000])
def test_bad_row_fails_alone_with_its_line(predict, content, scored, failed, said, split_size):
    result = predict(content, "--split-size", split_size)
    if failed[0][0] == "a":
        failed = [(result.failed[0][0], *failed[0][1:])]
    assert (result.code, result.y, result.failed) == (3, {key: OK[key] for key in scored}, failed)
    assert said in result.errors[0]["message"]


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("id,x\n", "no rows"),
        ("id,x", "no rows"),
        ("", "no rows"),
        ('id,n,x\na,"5 nail,1\nb,6",2\n', "each look like a row"),
        ("id,x\ncafé,1".encode("cp1252"), "Windows-1252"),
        (SWALLOWING, "--quoting none"),
        ('id,x\nsay \\"hi\\",1', "--quoting backslash"),
        ("Title\n" + R, "above the header"),
        (R + "Total,6\n", "looks like a total"),
    ],
)
def test_doubtful_file_gets_a_warning(predict, content, warning):
    result = predict(content)
    assert result.code == 0
    assert result.stderr.count(warning) == 1


def test_text_features_keep_their_blanks_unless_the_header_has_them(predict, tmp_path):
    model = exports.export_function(tmp_path / "m", lambda t: {"y": t + "!"}, t=(tf.string, [None]))
    assert predict("id,t\na, p \nb,\nc,[q]", model=model).y == {"a": " p !", "b": "!", "c": "[q]!"}
    assert predict("id, t\na,  p ", model=model, output="padded").y == {"a": " p !"}


@pytest.mark.parametrize(
    "content", [ESCAPED, ESCAPED.replace(",", "\t"), 'id,x\n"5\\"",1', 'id,x\n"a\\",b",1']
)
def test_quote_after_a_backslash_fails_its_row_and_names_the_flag(predict, content):
    result = predict(content)
    assert (result.code, result.rows) == (3, [])
    assert "--quoting backslash" in result.errors[0]["message"]


@pytest.mark.parametrize("delimiter", [",", ", "])
@pytest.mark.parametrize("keep", [[], ["--keep", "city"]])
def test_empty_cell_gets_the_default_unless_it_is_quoted(predict, tmp_path, delimiter, keep):
    lines = ["id,age,city", "a,1,", 'b,,""', 'c,"2",', "d,3,Oslo"]
    content = "\n".join(lines + lines[1:] * 5).replace(",", delimiter)
    rows = predict(content, *keep, model=city_model(tmp_path / "m")).rows[:4]
    assert [(row["years"], row["place"]) for row in rows] == [
        (1, "none"),
        (0, ""),
        (2, "none"),
        (3, "Oslo"),
    ]
    assert [row.get("city") for row in rows] == (["", "", "", "Oslo"] if keep else [None] * 4)


@pytest.mark.parametrize(("encoding", "code"), [("utf-8", 0), ("cp1252", 0), ("cp1251", 3)])
def test_first_accent_may_come_after_the_head(predict, encoding, code):
    key = "ключ" if encoding == "cp1251" else "café"
    padding = f"a,1,{' ' * 50_000}\n" * 25
    result = predict(f"id,x,pad\n{padding}{key},2,".encode(encoding))
    assert (result.code, result.y) == (code, {"a": 2} | ({} if code else {key: 4}))
    assert ("Windows-1252" in result.stderr) == (encoding == "cp1252")


def test_record_beyond_the_limit_fails_the_job_by_line(predict):
    result = predict('id,x\na,1\nb,"' + "9" * (65 << 20) + '"\n')
    assert result.code == 1
    assert "line 3" in result.stderr and "64 MiB" in result.stderr
