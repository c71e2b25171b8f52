"""`ctloc forget`."""

from typing import Annotated

import typer

from ctloc_db.cli.options import VOLUME_HELP
from ctloc_db.cli.output import AsJson, escape_unprintable, print_rows
from ctloc_db.cli.session import open_client


def forget(
    volumes: Annotated[list[str] | None, typer.Argument(metavar="[VOLUME]...", help=VOLUME_HELP)] = None,
    patient: Annotated[
        str | None, typer.Option(metavar="ID", help="A patient's id, or the hash that `ctloc volumes` lists.")
    ] = None,
    issuer: Annotated[str | None, typer.Option(help="The id's IssuerOfPatientID, if it has one.")] = None,
    whole_patient: Annotated[
        bool, typer.Option("--whole-patient", help="Also remove these patients' other volumes.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Remove volumes or a patient, and list the models that were fitted on them."""
    with open_client() as client:
        result = client.forget(*volumes or (), patient=patient, issuer=issuer, whole_patient=whole_patient)
    if as_json:
        print_rows([vars(result)], "json")
        return
    print(f"Volumes removed: {', '.join(map(str, result.volumes)) or 'none'}")
    if result.evaluated_scans:
        print(f"Scans removed from evaluations: {result.evaluated_scans}")
    if result.received_folders:
        print(f"Received series deleted: {result.received_folders}")
    if result.refit:
        print(f"Fitted on them, so to refit and then drop: {', '.join(result.refit)}")
    if result.retrain:
        print(f"Trained on them, so to train anew and then drop: {', '.join(result.retrain)}")
    for note in result.notes:
        print(escape_unprintable(note))
