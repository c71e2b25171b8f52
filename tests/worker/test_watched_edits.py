"""Rereading a watched directory keeps the labels that were edited after its annotation files were read."""

from ctloc_db.store import volumes
from ctloc_db.workflows.jobs.run import run_job
from ctloc_db.workflows.jobs.watch_directory import WatchedDirectory
from ctloc_db.workflows.viewer.editing import return_to_archive
from tests.support.contours import read_series, write_rtstruct
from tests.support.ingestion import query_rows, write_phantom_series


def test_only_changed_annotations_overwrite_an_edit(phantoms, tmp_path):
    context, watched = phantoms._context, tmp_path / "watched"
    scan = write_phantom_series(watched / "ct", 1)
    write_rtstruct(scan / "rs.dcm", read_series(scan), {"Spleen": range(2, 9)})
    (watched / "organs.csv").write_text("scan,organ,low_z_mm,high_z_mm\nct,liver,5,40\n")

    def write_and_read_table(*rows):
        (watched / "landmarks.csv").write_text("\n".join(["scan,patient,position,z_mm", *rows]))
        assert WatchedDirectory(context, watched, 0, {}).poll_changes()
        while jobs := phantoms.jobs.list("waiting"):  # a worker is slow to start and stop
            assert not run_job(context, jobs[-1].job, jobs[-1].kind, {}).failed
            query_rows(phantoms, f"DELETE FROM procrastinate_jobs WHERE id = {jobs[-1].job} RETURNING id")

    def read_labels():
        landmarks = query_rows(phantoms, "SELECT z_mm FROM annotations WHERE volume_id = 4")
        return [*landmarks, *query_rows(phantoms, "SELECT organ, high_z_mm FROM organ_labels ORDER BY 1")]

    write_and_read_table("ct,p1,0.6,0")
    assert read_labels() == [(0,), ("liver", 40), ("spleen", 40)]
    (edits := tmp_path / "edits.csv").write_text("organ,low_z_mm,high_z_mm\nliver,5,45\nspleen,5,50\n")
    phantoms.add(scan, landmarks={0.6: 10}, organs=edits)

    write_phantom_series(watched / "other", 2)
    write_and_read_table("ct,p1,0.6,0", "other,p1,0.6,0")
    assert read_labels() == [(10,), ("liver", 45), ("spleen", 50)]
    assert len({volume.patient for volume in phantoms.volumes()[3:]}) == 1

    write_and_read_table("ct,p1,0.6,5")
    assert read_labels() == [(5,), ("liver", 45), ("spleen", 50)]

    with context.database.snapshot() as connection:
        stored = volumes.get_volume(connection, 4)
    return_to_archive(context, stored)
    phantoms.correct(4, landmarks={"l3": 20})
    write_and_read_table("ct,p1,0.6,5")
    assert read_labels() == [] and phantoms.volumes()[3].role == "archive"
