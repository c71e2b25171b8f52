import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctloc_db.anatomy.annotation_files import marks
from ctloc_db.anatomy.annotation_files.marks import InvalidMark, Mark
from ctloc_db.anatomy.annotation_files.spreadsheet import parse_number
from ctloc_db.anatomy.annotation_files.table import LANDMARK_TABLE, read_rows
from ctloc_db.errors import RefusalError

VALID_TABLE = "scan,patient,landmark,z_mm\nct/a.nii,p1,lung_apex,-852.5\nct/a.nii,p1,t12,-1080\n"


@pytest.fixture
def table_reader(tmp_path):
    (tmp_path / "ct").mkdir()
    (tmp_path / "ct" / "a.nii").touch()

    def read_table_text(text):
        (tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_rows(tmp_path / "table.csv", LANDMARK_TABLE)

    return read_table_text


@pytest.mark.parametrize(
    "text",
    [
        VALID_TABLE,
        "\ufeff" + VALID_TABLE.replace("\n", "\r\n"),
        VALID_TABLE.replace("\n", "\r"),
        "sep=;\n" + VALID_TABLE.replace(",", ";").replace("852.5", "852,5").replace("1080", "1.080"),
        VALID_TABLE.replace(",", "\t"),
        VALID_TABLE.replace(",", " , "),
        VALID_TABLE.replace("-1080", '"-1,080"'),
        VALID_TABLE.replace("-852.5", '"-852,5"').replace("-1080", "\u22121\u00a0080 mm"),
        'Landmarks; "final,,,\n,,,\n' + VALID_TABLE.replace("\n", ",,\n\n,,,\n# note\n"),
        VALID_TABLE.replace("scan,patient,landmark,z_mm", "Scan,Patient ID,LANDMARK,Z (mm)"),
        VALID_TABLE.replace("lung_apex", "Lung apex").replace("t12", "T12"),
        VALID_TABLE.replace("ct/", ".\\CT\\"),
        VALID_TABLE.replace("ct/", "C:\\Users\\me\\study\\ct\\"),
        VALID_TABLE.replace("ct/", "./ct/", 1),
        VALID_TABLE + "scan,patient,landmark,z_mm\n",
        VALID_TABLE.replace("z_mm", "z_mm,note").replace("852.5", '852.5,"two\nlines, ""quoted"""'),
    ],
)
def test_read_table_accepts_spreadsheet_dialects(table_reader, tmp_path, text):
    table = table_reader(text)
    (rows,) = table.scans.values()
    assert (rows.path, rows.patients, table.unassigned_rows.marks) == (
        tmp_path / "ct" / "a.nii",
        {("p1", None)},
        [],
    )
    assert [(mark.level, mark.z_mm) for mark in rows.marks] == [("lung_apex", -852.5), ("t12", -1080)]


@pytest.mark.parametrize(
    ("row", "message_part"),
    [
        ("ct/a.nii,p1,karina,-900", "nearest names are carina"),
        ("ct/a.nii,p1,carina,-900,5", "More cells"),
        ("ct/a.nii,p1,carina,", "No z_mm"),
        ("ct/a.nii,p1,carina,inf", "not a number"),
        ("ct/a.nii,p1,carina,1e99", "not a number"),
        ("ct/a.nii,p1,carina,9.0.0", "not a number"),
        ("ct/a.nii,p1,1.5,-900", "between 0"),
        ('ct/a.nii,p1,"carina,-900', "Unknown landmark"),
        (",p1,carina,-900", "No scan"),
        ("ct/\0,p1,carina,-900", "No scan"),
    ],
)
def test_invalid_row_reports_line_and_preserves_other_rows(table_reader, row, message_part):
    header, *valid_rows = VALID_TABLE.splitlines()
    table = table_reader("\n".join(["Title", header, "", row, *valid_rows]))
    actual = [mark for rows in (table.unassigned_rows, *table.scans.values()) for mark in rows.marks]
    assert [(type(mark), mark.source_label) for mark in actual] == [
        (InvalidMark, "Line 4"),
        (Mark, "Line 5"),
        (Mark, "Line 6"),
    ]
    assert message_part in actual[0].problem


def test_ambiguous_number_is_invalid(table_reader):
    assert "ambiguous" in table_reader("landmark\tz_mm\nt12\t1,080\n").unassigned_rows.marks[0].problem


def test_read_table_parses_positions_and_instances(table_reader):
    table = table_reader(
        "landmark;position;SOPInstanceUID;Instance Number\n;0,665;1.2.3;\nL3;;;17,0\nL3;0,9;;1\n"
    )
    first, second, third = table.unassigned_rows.marks
    assert (first, second) == (Mark("Line 2", 0.665, None, "1.2.3"), Mark("Line 3", "l3", None, None, 17))
    assert "disagree" in third.problem


def test_distinct_windows_directories_do_not_resolve_to_one_scan(table_reader):
    table = table_reader("scan,landmark,z_mm\nC:\\one\\ct\\a.nii,t12,0\nC:\\two\\ct\\a.nii,l1,0\n")
    assert [rows.path.exists() for rows in table.scans.values()] == [False, False]


@pytest.mark.parametrize(
    ("text", "message_part"),
    [
        ("", "no header"),
        ("scan,landmark,z_cm\na,t12,3\n", "no header"),
        ("scan,landmark,z_mm\n", "no rows"),
        ("landmark,z_mm,Z mm\nt12,1,2\n", "more than one column"),
        (VALID_TABLE.encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_malformed_table_is_refused(table_reader, text, message_part):
    with pytest.raises(RefusalError, match=message_part):
        table_reader(text)


def test_oversized_table_is_refused(table_reader, monkeypatch):
    monkeypatch.setattr(marks, "MAX_TEXT_BYTES", 20)
    with pytest.raises(RefusalError, match="is over"):
        table_reader(VALID_TABLE)


@given(st.decimals(-9999, 9999, places=3), st.sampled_from([".,", ",.", ", ", ".'"]), st.booleans())
def test_parse_number_accepts_locale_separators(value, separators, is_grouped):
    text = format(value, ",f" if is_grouped else "f").translate(str.maketrans(".,", separators))
    assert parse_number(text, "z_mm", separators[0]) == float(value)


@given(st.text('ct/\\.,;"\n\r#-e019lL~:\0 '))
def test_arbitrary_rows_do_not_affect_valid_rows(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "any-rows.csv"
    path.write_text(VALID_TABLE + rows)
    assert next(iter(read_rows(path, LANDMARK_TABLE).scans.values())).marks[0] == Mark(
        "Line 2", "lung_apex", -852.5
    )
