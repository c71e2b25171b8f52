"""Model queries for `locate`, in plain SQL because importing SQLAlchemy would slow its startup."""

import numpy as np
from psycopg.rows import class_row

from ctloc_db.anatomy.phases import PhaseExample
from ctloc_db.results import ModelInfo
from ctloc_db.store.database import Connection
from ctloc_db.store.rows import DescriptorRow, ModelRow

DEFAULT_MODEL_KEY = ""  # the default model's name in `model_choices`

_SELECT_MODEL_INFO = """
    SELECT m.id, m.name, m.version, m.origin, m.descriptor_id, d.kind AS descriptor,
           d.settings AS descriptor_settings, m.settings, m.dimensions, m.created_at, m.ready,
           EXISTS (SELECT FROM model_choices c WHERE c.model_id = m.id AND c.name = m.name) AS current,
           EXISTS (SELECT FROM model_choices c WHERE c.model_id = m.id AND c.name = '') AS default
    FROM models m JOIN descriptors d ON d.id = m.descriptor_id
"""


def list_models(connection: Connection) -> list[ModelInfo]:
    """All models, oldest first, including those that are not ready."""
    return (
        connection.cursor(row_factory=class_row(ModelInfo))
        .execute(f"{_SELECT_MODEL_INFO} ORDER BY m.id")
        .fetchall()
    )


def get_model_info(connection: Connection, model_id: int) -> ModelInfo:
    return (
        connection.cursor(row_factory=class_row(ModelInfo))
        .execute(f"{_SELECT_MODEL_INFO} WHERE m.id = %s", [model_id])
        .fetchall()[0]
    )


def find_model_id(connection: Connection, name: str, version: int | None = None) -> int | None:
    if version is None:
        row = connection.execute("SELECT model_id FROM model_choices WHERE name = %s", [name]).fetchone()
    else:
        row = connection.execute(
            "SELECT id FROM models WHERE name = %s AND version = %s AND ready", [name, version]
        ).fetchone()
    return row[0] if row else None


def read_phase_examples(connection: Connection, with_starter: bool) -> list[PhaseExample]:
    query = """SELECT patient, label.phase, hu FROM phase_labels AS label JOIN enhancement USING (volume_id)
               JOIN volumes ON id = volume_id WHERE %s OR origin <> 'starter' ORDER BY id"""
    return [PhaseExample(*row) for row in connection.execute(query, [with_starter])]


def read_model(connection: Connection, model_id: int) -> ModelRow:
    name, kind, descriptor_settings, weights, settings, calibration, dimensions, mean, components = (
        connection.execute(
            """SELECT m.name, d.kind, d.settings, d.weights, m.settings, m.calibration,
                  m.dimensions, m.mean, m.components
           FROM models m JOIN descriptors d ON d.id = m.descriptor_id WHERE m.id = %s""",
            [model_id],
            binary=True,
        ).fetchall()[0]
    )
    return ModelRow(
        name,
        DescriptorRow(kind, descriptor_settings, weights),
        settings,
        calibration,
        np.frombuffer(mean, "<f4"),
        np.frombuffer(components, "<f4").reshape(dimensions, -1),
    )
