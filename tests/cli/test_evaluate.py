import csv
import json
import re
import shutil

import pytest

from ctloc_db import UsageError
from ctloc_db.workflows.evaluation.evaluate import _make_outlier_notes


def test_evaluate_defaults_to_paper_model_with_note(client, ctloc):
    status, stdout, stderr = ctloc("evaluate", "--context", "slice", "--apart", "visible-human-f*")
    assert status == 0
    assert "cross-validation from paper@1, 5 folds" in stdout
    assert "between landmarks" in stdout and "reported apart" in stdout
    assert "ctloc evaluate --landmarks FILE.csv" in stderr


def test_note_lists_outlier_volumes_and_mean_without_them():
    rows = [
        {"apart": False, "context": "slice", "scan": scan, "name": None, "slices": 10, "refused": 0.0}
        | dict.fromkeys(("mean_mm", "median_mm"), error_mm)
        for scan, error_mm in enumerate([10, 20, 30, 940], 1)
    ]
    (note,) = _make_outlier_notes(rows)
    assert "1 of 4" in note and "(scan 4)" in note and "20.0 mm, not 250.0 mm" in note
    assert _make_outlier_notes(rows[:3]) == _make_outlier_notes(rows[2:]) == []


def test_sweep_writes_plot_and_report(empty_client, cohort, ctloc, tmp_path):
    sweep = ["--sweep", "m=0..2", "--sweep", "weighting=all", "--folds", "2"]
    files = ["--plot", tmp_path / "figure.svg", "--report", tmp_path / "report.html"]
    status, stdout, _ = ctloc("evaluate", "--landmarks", cohort, *sweep, *files, "--csv")
    rows = list(csv.DictReader(stdout.splitlines()))
    assert status == 0 and len({(row["m"], row["weighting"]) for row in rows}) == len(rows) == 1 + 2 * 6
    svg = (tmp_path / "figure.svg").read_text()
    assert all(f">{label}<" in svg for label in ("single slice", "gaussian", "standard deviation (mm)"))
    page = (tmp_path / "report.html").read_text()
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 3
    assert f">{float(rows[-1]['mean_mm']):.1f}<" in page
    assert "scan-" not in page and "Secret" not in page


def test_runs_commands_list_show_compare_and_delete(empty_client, cohort, ctloc):
    first, second = empty_client.evaluate(landmarks=cohort, sweep={"k2": "1,3"}).runs
    assert "k2=3" in ctloc("runs", "list").stdout
    assert "abdomen" in ctloc("runs", "show", first, "--by", "region").stdout
    assert (
        json.loads(ctloc("runs", "compare", first, second, "--json").stdout.splitlines()[0])["slices"] == 210
    )
    assert len(ctloc("runs", "worst", second, "--limit", 3).stdout.splitlines()) == 4
    assert "own offset mm" in ctloc("runs", "suspects", second).stdout
    for name in empty_client.runs.plots(second):
        assert empty_client.runs.plot(second, name, "png").startswith(b"\x89PNG")
    assert ctloc("runs", "delete", first, 10**30).status == 2
    assert ctloc("runs", "delete", first).status == 0
    assert {row["run"] for row in empty_client.runs.sweep(second)} == {second}
    for invalid_options in ({"name": "pie"}, {"name": "sweep", "format": "gif"}):
        with pytest.raises(UsageError):
            empty_client.runs.plot(second, **invalid_options)


def test_report_escapes_html_and_handles_all_slices_refused(empty_client, cohort, sql):
    (run,) = empty_client.evaluate(landmarks=cohort, sweep={"robust": [True]}, apart=["scan-0"]).runs
    sql(empty_client, "UPDATE run_volumes SET manufacturer = '<script>'")
    sql(empty_client, "UPDATE predictions SET predicted_mm = NULL, low_mm = NULL, high_mm = NULL")
    page = empty_client.runs.report(run)
    assert "&lt;script&gt;" in page and "<script>" not in page and "100.0%" in page


def test_evaluate_reports_invalid_scans_and_scores_valid_scans(
    empty_client, cohort, write_cohort_table, ctloc, tmp_path
):
    table = write_cohort_table({number: f"p{number}" for number in range(4)})
    shutil.copy(cohort.parent / "scan-0.nii", tmp_path / "copy.nii")
    table.write_text(table.read_text() + "\nmissing.nii,p8,t12,20\ncopy.nii,p9,t12,20\n")
    status, stdout, stderr = ctloc("evaluate", "--landmarks", table, "--folds", "all", "--json")
    assert status == 1 and "(not-found)" in stderr and "copy.nii: skipped (duplicate)" in stderr
    assert json.loads(stdout.splitlines()[0])["slices"] == 4 * 30
    status, stdout, stderr = ctloc("evaluate", "--landmarks", tmp_path / "none.csv", "--folds", "2")
    assert (status, stdout) == (1, "") and "none.csv" in stderr


@pytest.mark.parametrize(
    "arguments",
    [("--sweep", "m"), ("--by", "colour"), ("--plot", "a.gif"), ("--report", "no/directory/a.html")],
)
def test_usage_errors_precede_evaluation(empty_client, cohort, ctloc, arguments):
    assert ctloc("evaluate", "--landmarks", cohort, "--folds", "2", *arguments).status == 2
    assert empty_client.runs.list() == []
