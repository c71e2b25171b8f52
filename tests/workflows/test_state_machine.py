"""These invariants hold after every operation on scans and on the archive, in any order.

No file of the user's changes. A volume with an intact copy can be fetched. `fetch` gives only the files of
the volume's patient, never mixes a scan with its altered copy, and names the directory that it read.
A volume id never passes to another scan, also after a restore.
"""

import io
import os
import random
import shutil
import tempfile
from pathlib import Path

import pydicom
import pytest

from tests.support.ingestion import (
    LANDMARKS,
    find_patient_volumes,
    read_directory,
    read_file_set,
    receive_series,
)
from tests.support.phantom import make_datasets, make_phantom, save_datasets, set_tags

SEEDS = range(int(os.environ.get("CTLOC_ORDER_SEEDS", "1")))
STEPS = 40
DIRECTORY_NAMES = "abcd"


class Simulation:
    """Four user directories, an inbox, and a model of the copies that ctloc has indexed."""

    def __init__(self, client, root, seed):
        self.client, self.rng, self.user_directory, self.inbox = (
            client,
            random.Random(seed),
            root / "user",
            root / "inbox",
        )
        self.scans = {}  # the directory of each scan's original files, by (patient, variant)
        for number, patient in enumerate("PPQ"):
            images = make_datasets(
                make_phantom(8, 32, seed=number), 7.9, 5.0, PatientID=patient, PatientName="Doe"
            )
            self.scans[patient, number] = save_datasets(root / f"scan-{number}", images)
            if number == 0:  # two altered copies that keep the UIDs and the id
                self.scans[patient, "unnamed"] = save_datasets(
                    root / "unnamed", set_tags(images, PatientName="")
                )
            elif number == 1:
                images[-2].PixelData = images[-3].PixelData[:-2] + b"\1\0"
                self.scans[patient, "edited"] = save_datasets(root / "edited", images)
        self.scans["PSEUDONYM", 2] = save_datasets(
            root / "pseudonymised", set_tags(images, PatientID="PSEUDONYM")
        )
        self.files = {scan: read_file_set(directory) for scan, directory in self.scans.items()}
        self.indexed_copies = set()  # (scan, directory) pairs that are unmodified since they were indexed
        self.backups = []  # each backup file, with `indexed_copies` at that time
        self.backup_directory = root
        self.delivered = {}  # by volume id
        self.known_ids = self.list_volume_ids()
        self.overwrite_directory()

    def list_volume_ids(self):
        return {volume.volume for volume in self.client.volumes()}

    def choose_directory(self):
        return self.user_directory / self.rng.choice(DIRECTORY_NAMES)

    def choose_existing_directory(self):
        return self.rng.choice(sorted(self.user_directory.iterdir()) or [self.choose_directory()])

    def identify_scan(self, directory):
        return next((scan for scan, files in self.files.items() if files == read_file_set(directory)), None)

    # File actions.

    def overwrite_directory(self):
        shutil.copytree(
            self.rng.choice(list(self.scans.values())), self.choose_directory(), dirs_exist_ok=True
        )

    def copy_directory(self):
        if (source := self.choose_existing_directory()).exists() and source != (
            target := self.choose_directory()
        ):
            shutil.copytree(source, target, dirs_exist_ok=True)

    def move_directory(self):
        if (source := self.choose_existing_directory()).exists() and not (
            target := self.choose_directory()
        ).exists():
            source.rename(target)

    def delete_directory(self):
        shutil.rmtree(self.choose_existing_directory(), ignore_errors=True)

    def delete_slice(self):
        if len(files := sorted(self.choose_existing_directory().glob("*"))) > 4:
            self.rng.choice([files[0], files[-1]]).unlink()

    def copy_from_inbox(self):
        if directories := sorted(self.inbox.glob("series/*")):
            shutil.rmtree(target := self.choose_directory(), ignore_errors=True)
            shutil.copytree(self.rng.choice(directories), target)

    # Client actions.

    def index_scan(self):
        self.record_results(directory := self.choose_existing_directory(), self.client.index(directory))

    def add_scan(self):
        self.record_results(
            directory := self.choose_existing_directory(), self.client.add(directory, landmarks=LANDMARKS)
        )

    def receive_scan(self):
        (result,) = receive_series(self.client, self.inbox, self.rng.choice(list(self.scans.values())))
        self.record_results(self.inbox / result.location, [result])

    def forget_patient(self):
        patient = self.rng.choice(["P", "Q", "PSEUDONYM"])
        if find_patient_volumes(self.client, patient):
            self.client.forget(patient=patient)
            self.indexed_copies = {
                (scan, directory) for scan, directory in self.indexed_copies if scan[0] != patient
            }
            assert not find_patient_volumes(self.client, patient) and patient not in read_patient_ids(
                read_file_set(self.inbox)
            )

    def create_backup(self):
        path = self.backup_directory / f"backup-{len(self.backups)}"
        self.client.db.backup(path)
        self.backups.append((path, set(self.indexed_copies)))

    def restore_backup(self):
        if self.backups:
            path, indexed_copies = self.rng.choice(self.backups)
            self.client.db.restore(path, replace=True)
            self.indexed_copies &= indexed_copies

    def record_results(self, directory, results):
        assert all(result.reason != "internal-error" for result in results), results
        if (scan := self.identify_scan(directory)) and results[0].ok:
            self.indexed_copies.add((scan, directory))

    def run_step(self):
        file_actions = [
            self.overwrite_directory,
            self.overwrite_directory,
            self.copy_directory,
            self.move_directory,
            self.delete_directory,
            self.delete_slice,
            self.copy_from_inbox,
        ]
        client_actions = [
            *[self.index_scan] * 5,
            self.add_scan,
            self.add_scan,
            self.receive_scan,
            self.forget_patient,
            self.create_backup,
            self.restore_backup,
        ]
        action, before = (
            self.rng.choice([*file_actions, *client_actions]),
            read_directory(self.user_directory),
        )
        previous_ids = self.list_volume_ids()
        action()
        if action not in file_actions:
            self.delivered.clear()
        new_ids = self.list_volume_ids() - previous_ids
        assert action == self.restore_backup or not new_ids & self.known_ids
        self.known_ids |= new_ids
        assert action in file_actions or read_directory(self.user_directory) == before
        after = read_directory(self.user_directory)
        modified = {self.user_directory / name[0] for name, _ in before.items() ^ after.items()}
        self.indexed_copies = {
            (s, f) for s, f in self.indexed_copies if f not in modified and self.identify_scan(f) == s
        }
        self.backups = [(path, indexed_copies & self.indexed_copies) for path, indexed_copies in self.backups]
        for patient in ("P", "Q", "PSEUDONYM"):
            fetched = [
                files
                for volume in find_patient_volumes(self.client, patient)
                if (files := self.fetch_volume(volume))
            ]
            assert read_patient_ids(set().union(*fetched)) <= {patient}
            assert all(
                self.files[scan] in fetched for scan, _ in self.indexed_copies if scan[0] == patient
            ), action
        assert read_directory(self.user_directory) == after

    def fetch_volume(self, volume_id):
        with tempfile.TemporaryDirectory() as output_directory:
            (result,) = self.client.fetch(volume_id, range=(0, 1), out=output_directory)
            files = read_file_set(Path(output_directory))
        if files:
            location = Path(result.location)  # a file, if the volume is a single image
            assert files <= (read_file_set(location) if location.is_dir() else {location.read_bytes()})
            assert any(files <= original for original in self.files.values())
            # File actions must not change the files that `fetch` returns for a volume.
            assert self.delivered.setdefault(volume_id, files) == files
        return files


def read_patient_ids(files):
    return {pydicom.dcmread(io.BytesIO(data), specific_tags=["PatientID"]).PatientID for data in files}


@pytest.mark.parametrize("seed", SEEDS)
def test_invariants_hold_for_random_operation_order(phantoms, tmp_path, seed):
    simulation = Simulation(phantoms, tmp_path, seed)
    for _ in range(STEPS):
        simulation.run_step()
