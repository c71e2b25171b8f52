"""The commands that process the whole atlas or archive: time and peak memory at ten times the size."""

from benchmarks.bench import Bench, print_header, print_row
from benchmarks.synthetic import atlas
from benchmarks.synthetic.archive import ensure_refit_database
from benchmarks.synthetic.series import write_series_batch
from tests.support.truth import read_landmarks


def measure(bench: Bench) -> None:
    _measure_refitting(bench)
    _measure_training(bench)


def _measure_refitting(bench: Bench) -> None:
    sizes, columns = atlas.get_atlas_sizes(bench), []
    for size in sizes:
        directory = bench.reset_temp_directory()
        file, backup = directory / "atlas.npz", directory / "backup"
        with (
            bench.copy_database(ensure_refit_database(bench, size)) as database,
            bench.copy_database(bench.ensure_starter_database(), "other") as other,
        ):
            with bench.connect(database) as client:
                archive_id, atlas_id = (client.volumes(role)[0].volume for role in ("archive", "atlas"))
            cases = {
                "evaluate --context slice": (database, "evaluate", "--context", "slice"),
                "model export": (database, "model", "export", file),
                "model import": (other, "model", "import", file),
                "model fit --no-apply": (database, "model", "fit", "--no-apply"),
                "model apply": (database, "model", "apply"),
                "model use, with nothing to apply": (database, "model", "use", "learned@3"),
                "model drop": (database, "model", "drop", "learned@1"),
                "forget an archive volume": (database, "forget", archive_id),
                "forget an atlas volume": (database, "forget", atlas_id),
                "db backup": (database, "db", "backup", backup),
                "db restore": (other, "db", "restore", backup, "--replace"),
            }
            columns.append({name: bench.run_command(*arguments) for name, arguments in cases.items()})
    names = (f"{size:,} slices{unit}" for size in sizes for unit in (": s", ": peak MB"))
    print_header("An atlas and an archive, each of this size", "command", *names)
    for name in columns[0]:
        print_row(
            name, *(cell for column in columns for cell in (column[name].ms / 1000, column[name].peak_mb))
        )


def _measure_training(bench: Bench) -> None:
    print_header("Training on ten scans", "command", "s", "peak MB")
    landmarks = [read_landmarks(bench.shared / "dicom", name) for name in ("chest-implicit", "abdomen-5mm")]
    with bench.copy_database(bench.ensure_starter_database()) as database:
        with bench.connect(database) as client:
            for number, directory in enumerate(write_series_batch(bench, 10)):
                client.add(directory, landmarks=landmarks[number % 2])
        steps = bench.choose_size(20, 2)
        process = bench.run_command(database, "model", "train", "--steps", steps)
        print_row(f"model train --steps {steps}", process.ms / 1000, process.peak_mb)
