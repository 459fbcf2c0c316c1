import runpy
from pathlib import Path

import pandas
import pytest

import mpcpack

JOB = runpy.run_path(str(Path(__file__).parents[2] / "launchers/private_join.py"))
CLEAN = "id,s5,progression\n7,4.8598,1151\n120,-3.5,75\n"


@pytest.fixture
def read(tmp_path):
    def read_lab(text, encoding="utf-8", **options):
        (path := tmp_path / "lab.csv").write_bytes(text.encode(encoding))
        return JOB["read"](path, JOB["LAB"], **options).to_numpy().tolist()

    return read_lab


@pytest.mark.slow
def test_the_clinic_alone_gets_pandas_figures_under_its_own_codes(warm, tmp_path):
    files = JOB["write_examples"](tmp_path)
    coded = pandas.read_csv(files[0])
    coded.assign(sex=coded["sex"] - 1).to_csv(files[0], index=False)
    clinic, lab = map(JOB["read"], files, [JOB["CLINIC"], JOB["LAB"]])
    report, at_lab = warm().run(JOB["job"], mpcpack.per_rank(clinic, lab))
    assert at_lab is None
    assert list(report)[:2] == ["mean, sex 0", "mean, sex 1"]
    assert list(report.values()) == pytest.approx(JOB["with_pandas"](clinic, lab), rel=1e-3)
    for few in lab[:5], lab.assign(id=range(len(lab))):
        assert warm().run(JOB["job"], mpcpack.per_rank(clinic, few)) == [{}, None]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t").replace("\n", "\r\n"),
        "\ufeffID; S5 ;Progression;Note\n007;4,8598;1.151;a\n;;;\n\n0120;-3,5;75;b;\n",
        'Results, "March\n\nprogression,id,s5\n"1,151",7,4.8598\n75,120,-3.5',
        'id,s5,progression\n7.0,"4,8598",1151\n120.0,"-3,5",75\n',
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, text):
    assert read(text) == [["7", 4.8598, 1151], ["120", -3.5, 75]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "8,4,5,60\n", "line 4: an extra field is '60'"),
        ("Title\n" + CLEAN + "8,4,5,6,0\n", "line 5, saw 5"),
        (CLEAN + "8,4\n", "line 4: progression is ''"),
        (CLEAN + "8,n/a,1\n", "line 4: s5 is 'n/a'"),
        (CLEAN + "07,1,2\n", "line 4.*each id only once"),
        (CLEAN + "1.2E+11,1,2\n", "a spreadsheet has rounded"),
        (CLEAN + "Total,1,2\n", "no patient"),
        (CLEAN + "8,1,1e9\n", "larger units"),
        ("id;s5;progression\n7;1.234;5\n", "line 2: s5 is '1.234'.*--decimal"),
        ("id;s5;progression\n7;1.5;5\n8;2,5;5\n", "not a number like the others"),
        ("id,s5\n7,1\n", "lacks progression"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(read, text, message):
    with pytest.raises(ValueError, match=f"lab.csv.*{message}"):
        read(text)


def test_the_decimal_mark_can_be_given_and_another_encoding_is_named(read):
    assert read("id;s5;progression\n7;1.234;5\n", decimal=",") == [["7", 1234, 5]]
    with pytest.raises(ValueError, match="not UTF-8"):
        read(CLEAN, "utf-16")
