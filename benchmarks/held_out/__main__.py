"""The model card's tables: five folds by patient, each with networks, an atlas and a calibration of its own.

    python -m benchmarks.held_out ../shared --networks build/networks [--folds 2 3 4]

It reuses the networks that `ctloc model build-starter --networks` kept, and trains any that are missing.
"""

import argparse
from pathlib import Path

from benchmarks.held_out import alignment, organs, phases, positions, refusals, review
from benchmarks.held_out.cases import build_held_out_cases
from ctloc_db import Locator
from ctloc_db.workflows.exchange.build_starter import STARTER_STEPS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shared", type=Path)
parser.add_argument("--networks", type=Path, required=True)
parser.add_argument("--steps", type=int, default=STARTER_STEPS)
parser.add_argument("--folds", type=int, nargs="+", default=range(5), help="report only these")
arguments = parser.parse_args()
cases = build_held_out_cases(arguments.shared / "corpus", arguments.steps, arguments.networks)
for part in (positions, organs, phases, refusals, review, alignment):
    part.print_report([case for case in cases if case.fold in arguments.folds])
phases.print_dicom_report(arguments.shared / "dicom", Locator())
