"""Writes `0009.tar.gz`: a backup of a database that release 0.2.0 filled, its generated scans and answers.

It uses that release's modules, with procrastinate 3.10.0 and the `train` extra, so run it in a checkout of
commit 3863caf: `PYTHONPATH=. python THIS_FILE OUT.tar.gz`.
"""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import psycopg

import ctloc_db
from tests.support.ingestion import LANDMARKS, receive, settled, truncate, wait_for, working
from tests.support.phantom import datasets, new_uid, nifti, phantom, retag, save

ROOT = Path("/tmp/ctloc-0009")  # the backup holds paths, so they must not depend on the machine


def make_pixels(seed):
    return phantom(12, 32, seed) // 8 * 8


def make_scan(seed, patient_id, quarter_turns=0, **tags):
    defaults = {
        "PatientID": patient_id,
        "PatientName": f"{patient_id}^Test",
        "PatientBirthDate": f"{1950 + seed}0203",
        "PatientSex": "FM"[seed % 2],
        "StudyDate": f"{2000 + seed}0405",
        "StudyTime": "101500",
        "SeriesNumber": 2,
        "SeriesDescription": "Thorax 5.0 Übersicht",
        "ConvolutionKernel": "B31f",
    }
    return datasets(np.rot90(make_pixels(seed), quarter_turns, (1, 2)), pixel_mm=12.0, **defaults | tags)


def save_nifti(name, seed):
    nifti(make_pixels(seed), pixel_mm=12.0).to_filename(ROOT / name)
    return ROOT / name


def write_tables(name, patient_by_scan):
    """Returns the landmark table and the organ table, as keyword arguments of `add`."""
    landmarks, organs = ["scan,patient,position,z_mm"], ["scan,organ,low_z_mm,high_z_mm"]
    for scan, patient in patient_by_scan.items():
        landmarks += [f"{scan.name},{patient},{position},{z_mm}" for position, z_mm in LANDMARKS.items()]
        organs += [f"{scan.name},kidneys,10,45", f"{scan.name},liver,25,"]
    paths = {kind: ROOT / f"{name}-{kind}.csv" for kind in ("landmarks", "organs")}
    paths["landmarks"].write_text("\n".join(landmarks))
    paths["organs"].write_text("\n".join(organs))
    return paths


def fill_atlas(client):
    ann, bob, cem = (save(ROOT / n, make_scan(seed, n)) for seed, n in enumerate(["ann", "bob", "cem"]))
    first, second, third, fourth = (save_nifti(f"atlas-{n}.nii.gz", 20 + n) for n in range(1, 5))
    # Two tables use "p01" for different people. The first also gives "p02" to two scans of one person.
    client.add(**write_tables("first", {first: "p01", second: "p02", third: "p02", ann: "p03"}))
    client.add(**write_tables("second", {fourth: "p01", bob: "bob", cem: "cem"}))
    client.model.fit(components=8)
    client.evaluate(folds=2, contexts=["slice"])
    client.model.export(ROOT / "atlas.npz")
    client.model.train("own", steps=150)
    client.model.use("own")
    client.evaluate(**write_tables("test", {save_nifti("test.nii.gz", 30): "p09"}))


def fill_archive(client):
    client.index(save(ROOT / "first", make_scan(4, "eva", IssuerOfPatientID="North")))
    client.index(shutil.copytree(ROOT / "first", ROOT / "second"))
    client.index(save(ROOT / "no-issuer", make_scan(4, "eva", StudyDate="20240101")))
    client.index(save(ROOT / "named", images := make_scan(5, "dee")))
    client.index(save(ROOT / "name-removed", retag(images, PatientName="")))
    client.index(save(ROOT / "one", make_scan(6, "1", PatientName="One^Olga")))
    client.index(save(ROOT / "stranger", make_scan(7, "1", PatientName="Stranger^Sam")))
    client.index(save(ROOT / "rotated", make_scan(8, "rob", quarter_turns=2)))
    client.index(save(ROOT / "placeholder", make_scan(9, "ANONYM")))
    client.index(save_nifti("voxels.nii.gz", 10))
    client.index(shutil.make_archive(ROOT / "zipped", "zip", save(ROOT / "zipped", make_scan(11, "zoe"))))
    shutil.rmtree(ROOT / "zipped")

    study_uid = new_uid()
    for inbox, images in [
        ("home/inbox", make_scan(12, "gus")),
        ("elsewhere", make_scan(13, "fay", StudyInstanceUID=study_uid)),
        ("elsewhere", make_scan(13, "fay", StudyInstanceUID=study_uid, ImageType=["LOCALIZER"])[:1]),
    ]:
        receive(client, ROOT / inbox, save(ROOT / "sent", images))
        shutil.rmtree(ROOT / "sent")
    truncate(save(ROOT / "damaged", make_scan(14, "dan")) / "0003.dcm")
    client.index(ROOT / "damaged", queue=True)
    volume_count = len(client.volumes())
    save(ROOT / "watched/scan", make_scan(15, "wes"))
    with working(client, watch=ROOT / "watched"):
        wait_for(lambda: len(client.volumes()) > volume_count and settled(client))
    client.index(save(ROOT / "waiting", make_scan(16, "wil")), queue=True)


def count_rows(url):
    with psycopg.connect(url) as connection:
        tables = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'ctloc' ORDER BY 1")
        return {
            table: connection.execute(f"SELECT count(*) FROM ctloc.{table}").fetchone()[0]
            for (table,) in tables.fetchall()
        }


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    with ctloc_db.connect(home=ROOT / "home", starter=False) as client:
        try:
            fill_atlas(client)
            fill_archive(client)
            volumes = client.volumes()
            answers = {
                "row_counts": count_rows(client.url),
                "volumes": [vars(volume) for volume in volumes],
                "slices": {v.volume: client.stored_location(v.volume).as_dict()["slices"] for v in volumes},
                "located": client.locate(ROOT / "waiting")[0].as_dict()["slices"],
                "summary": client.runs.summary(1),
                "jobs": [[job.job, job.state, job.source] for job in client.jobs.list()],
            }
            client.db.backup(ROOT / "site.dump")
        finally:
            client.db.stop()
    (ROOT / "answers.json").write_text(json.dumps(answers, default=str).replace(str(ROOT), "@ROOT@"))
    shutil.rmtree(ROOT / "home/postgres")
    with tarfile.open(sys.argv[1], "w:gz") as archive:
        for path in sorted(ROOT.iterdir()):
            archive.add(path, path.name, filter=remove_owner)


if __name__ == "__main__":
    ROOT.mkdir()
    try:
        main()
    finally:
        shutil.rmtree(ROOT)
