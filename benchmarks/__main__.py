"""Times ctloc, and prints the figures behind docs/performance.md. Needs the extras `train` and `dev`."""

import argparse
import os
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from benchmarks.bench import Bench

DEFAULT_PARTS = (
    "pipeline",
    "locating",
    "indexing",
    "finding",
    "searching",
    "commands",
    "routes",
    "maintenance",
    "fetching",
)
PARTS = (*DEFAULT_PARTS, "reviewing")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all but the last"
    )
    parser.add_argument("--quick", action="store_true", help="use small inputs, as a smoke test")
    parser.add_argument("--slices", type=int, metavar="N", help="finding: the archive's size")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the large inputs here, and reuse them")
    parser.add_argument("--shared", type=Path, default=Path(__file__).resolve().parents[2] / "shared")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if not (arguments.shared / "corpus").is_dir():
        parser.error("--shared must name the directory that contains corpus/ and dicom/")

    failed_parts = []
    with ExitStack() as stack:
        work_directory = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bench = Bench(arguments.shared.resolve(), work_directory.resolve(), arguments.quick, arguments.slices)
        for name in [name for name in os.environ if name.startswith("CTLOC_") and name != "CTLOC_CACHE"]:
            del os.environ[name]
        os.environ.update(CTLOC_HOME=str(bench.server.home), CTLOC_PATIENT_KEY="benchmark" * 4)
        bench.server.start()
        stack.callback(bench.server.stop)
        for part in arguments.parts or DEFAULT_PARTS:
            start = time.perf_counter()
            try:
                import_module(f"benchmarks.parts.{part}").measure(bench)
            except Exception:  # the remaining parts are still worth measuring
                traceback.print_exc()
                failed_parts.append(part)
            print(f"{part} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    if failed_parts:
        sys.exit(f"These parts failed: {', '.join(failed_parts)}")


main()
