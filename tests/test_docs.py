"""Runs the manual's examples, and checks its reference pages, links, reasons and tables."""

import io
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pydicom
import pytest
import typer

import ctloc_db
from ctloc_db.cli.main import app
from ctloc_db.errors import WarningCode
from ctloc_db.store.schema import metadata
from tests.support.phantom import load_grid, make_nifti, save_datasets, set_tags

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))


def read_page(page):
    return (ROOT / page).read_text()


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read_page(page), re.DOTALL | re.MULTILINE)


def run_pipe(line, ctloc, monkeypatch):
    stdout = ""
    for command in line.split(" | "):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdout.encode())))
        status, stdout, stderr = ctloc(*shlex.split(command, comments=True)[1:])
        assert status == 0 and stdout, (command, stderr)
    return stdout


def link_example_scans(directory, abdomen, chest, slice_name):
    """Creates the paths that the examples name."""
    (directory / "scans").mkdir()
    for name, target in {
        "scans/abdomen": abdomen,
        "scans/chest": chest,
        "scan": abdomen,
        "slice.dcm": abdomen / slice_name,
        "prior": chest,
    }.items():
        (directory / name).symlink_to(target)
    (directory / "landmarks.csv").write_text("scan,landmark,z_mm\nscan,t12,-235.4\nscan,l3,-328.4\n")


@pytest.fixture
def example_directory(torsos, torso_scans, tmp_path, monkeypatch):
    link_example_scans(tmp_path, torso_scans / "abdomen", torso_scans / "chest", "0021.dcm")
    monkeypatch.chdir(tmp_path)


def run_commands(page, ctloc, monkeypatch):
    for line in "".join(read_code_blocks(page, "sh")).splitlines():
        if line.startswith("ctloc ") and not line.startswith("ctloc serve"):  # which does not return
            run_pipe(line, ctloc, monkeypatch)


def test_readme_commands(example_directory, ctloc, monkeypatch):
    run_commands("README.md", ctloc, monkeypatch)
    assert list(Path().glob("part/*.dcm"))


def test_start_and_find_page_commands(client, shared, ctloc, tmp_path, monkeypatch):
    """These locate the example head and find lungs, which needs the starter atlas and real anatomy."""
    link_example_scans(tmp_path, shared / "dicom/abdomen-5mm", shared / "dicom/chest-implicit", "1-30.dcm")
    monkeypatch.chdir(tmp_path)
    run_commands("docs/start.md", ctloc, monkeypatch)
    assert len(list(Path().glob("cohort/volume-*"))) == 2
    run_commands("docs/find.md", ctloc, monkeypatch)


def test_archive_guide_examples(example_directory, torsos, ctloc, sql, monkeypatch, database_url):
    for year in (1989, 1990):
        datasets = [pydicom.dcmread(file) for file in Path("scan").iterdir()]
        uids = {"StudyInstanceUID": f"1.2.{year}", "SeriesInstanceUID": f"1.3.{year}"}
        save_datasets(
            f"in-{year}", set_tags(datasets, StudyDate=f"{year}0101", BodyPartExamined="CHEST", **uids)
        )
    scan, *_ = torsos.index("scan", "in-1989", "in-1990")
    for page in ("docs/cohort.md", "docs/l3.md", "docs/priors.md", "docs/audit.md"):
        for line in "".join(read_code_blocks(page, "sh")).splitlines():
            assert len(run_pipe(line, ctloc, monkeypatch).splitlines()) > 1, line
    for line in "".join(read_code_blocks("docs/review.md", "sh")).splitlines():
        assert run_pipe(
            line.replace(" 64 ", f" {scan.volume} ").replace("l3/", "corrected/"), ctloc, monkeypatch
        )
    exec(
        "".join(read_code_blocks("docs/review.md", "python")).replace("64", str(scan.volume)),
        {"client": torsos},
    )
    for page in {f"docs/{page.name}" for page in MANUAL} - {"docs/analytics.md"}:  # see test_analytics.py
        for query in read_code_blocks(page, "sql"):
            assert sql(torsos, query.replace("(64)", f"({scan.volume})")), query
    exec("".join(read_code_blocks("docs/l3.md", "python")), {"client": torsos})
    backup, restore = next(
        block for block in read_code_blocks("docs/database.md", "sh") if "backup" in block
    ).splitlines()
    run_pipe(backup, ctloc, monkeypatch)
    monkeypatch.setenv("CTLOC_DATABASE_URL", database_url)
    assert "3 archive volumes" in run_pipe(restore, ctloc, monkeypatch)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_python_examples(example_directory, page, capsys):
    exec("\n".join(read_code_blocks(page, "python")), {})
    assert "abdomen" in capsys.readouterr().out


@pytest.mark.slow
def test_pipeline_examples(shared, tmp_path, monkeypatch):
    pytest.importorskip("torch", reason="needs the train extra")
    monkeypatch.chdir(tmp_path)
    hu, _ = load_grid(shared / "dicom" / "abdomen-5mm")
    make_nifti(hu).to_filename("ct.nii.gz")
    make_nifti((hu > 200).astype("uint8")).to_filename("mask.nii.gz")
    check = f"    assert images.shape[1:] == masks.shape[1:] == image.shape != {hu.T.shape}"
    Path("example.py").write_text("\n".join([*read_code_blocks("docs/pipelines.md", "python"), check]))
    assert b"torch.Size" in subprocess.check_output([sys.executable, "example.py"])


def test_sqlalchemy_example(empty_client, cohort):
    empty_client.add(landmarks=cohort)
    (run,) = empty_client.evaluate("paper", folds=2).runs
    names = {"client": empty_client}
    exec("\n".join(read_code_blocks("docs/analytics.md", "python")), names)
    assert [(row.run, row.context, row.slices) for row in names["rows"]] == [(run, "volume", 7 * 30)]


def test_reference_is_current():
    for path, text in runpy.run_path(ROOT / "scripts/write_reference.py")["render_pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "Run python scripts/write_reference.py"


def test_manual_builds_without_broken_links(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path], cwd=ROOT, check=True
    )


def test_every_command_has_a_method():
    assert [name for name in typer.main.get_command(app).commands if not hasattr(ctloc_db.Client, name)] == []


def test_every_exported_name_exists():
    assert all(getattr(ctloc_db, name) for name in ctloc_db.__all__)


def test_every_reason_is_documented():
    documented = set(re.findall(r"^\| `([a-z-]+)` \|", read_page("docs/reasons.md"), re.MULTILINE))
    assert documented == {*ctloc_db.Reason, *WarningCode}


def test_every_table_is_documented():
    assert [name for name in metadata.tables if f"`{name}`" not in read_page("docs/schema.md")] == [
        "procrastinate_jobs"
    ]


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_links_in_root_pages_resolve(page):
    for path, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            }


def test_readme_and_index_list_every_page():
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in read_page("README.md")] == []
    assert [page.name for page in MANUAL if f"({page.name})" not in read_page("docs/index.md")] == [
        "index.md"
    ]
