import json
import zipfile

import numpy as np
import pytest

import ctloc_db
from ctloc_db import CtlocError, starter
from ctloc_db.features.learned import pack_networks, unpack_networks
from ctloc_db.features.onnx_check import check_network
from tests.support.ingestion import LANDMARKS, locate_heights, query_rows, write_phantom_series
from tests.support.phantom import generate_uid


def test_export_preserves_predictions_and_omits_identifiers(client, postgres, empty_template, tmp_path):
    # The duration of a fit or an import grows with the atlas.
    query_rows(client, "DELETE FROM volumes WHERE id > 12")
    study_uid = generate_uid()
    site_scan = write_phantom_series(tmp_path / "Jane Roe", PatientID="ID-4711", StudyInstanceUID=study_uid)
    client.add(site_scan, landmarks=LANDMARKS)
    client.model.fit("paper", k2=2)  # although the starter's volumes have no pixels
    exported = client.model.export(tmp_path / "atlas.npz", credit="Scans of Example Hospital")
    assert exported.models == ["learned@1", "paper@2"]
    with zipfile.ZipFile(tmp_path / "atlas.npz") as zipped:
        content = b"".join(map(zipped.read, zipped.namelist()))
    query = "SELECT patient, fingerprint, series_uid FROM volumes WHERE origin = 'site'"
    identifiers = query_rows(client, query)[0]
    assert not [text for text in ("Jane", "ID-4711", study_uid, *identifiers) if text.encode() in content]

    with (
        postgres.create_database(source_url=empty_template) as url,
        ctloc_db.connect(url, starter=False) as other_client,
    ):
        assert [info.default for info in other_client.model.import_(tmp_path / "atlas.npz")] == [True, False]
        assert np.array_equal(
            locate_heights(other_client, site_scan, model="paper"),
            locate_heights(client, site_scan, model="paper"),
        )
        other_client.model.export(tmp_path / "again.npz", "paper")
    credits = json.loads(np.load(tmp_path / "again.npz")["manifest"].tobytes())["credits"]
    assert "Cancer Imaging Archive" in credits and "Example Hospital" in credits

    before = client.volumes(), client.model.list()
    client.model.import_(tmp_path / "atlas.npz")
    assert (client.volumes(), client.model.list()) == before


def test_import_keeps_current_models(phantoms, postgres, phantom_template, tmp_path):
    with postgres.create_database(source_url=phantom_template) as url, ctloc_db.connect(url) as other_client:
        other_client.model.fit(k2=2)
        other_client.model.export(tmp_path / "atlas")
    assert [
        (info.version, info.current, info.default) for info in phantoms.model.import_(tmp_path / "atlas")
    ] == [(2, False, False)]


CORRUPTIONS = {
    "newer": lambda manifest, arrays: manifest.update(format=99),
    "no models": lambda manifest, arrays: manifest.update(models=[]),
    "name": lambda manifest, arrays: manifest["models"][0].update(name="x; DROP TABLE"),
    "setting": lambda manifest, arrays: manifest["models"][0]["settings"].update(k1=1.5),
    "calibration": lambda manifest, arrays: manifest["models"][0]["calibration"].update(base_mm=float("nan")),
    "a site's patient": lambda manifest, arrays: manifest["volumes"][-1].update(patient="a" * 32),
    "text": lambda manifest, arrays: manifest["volumes"][-1].update(manufacturer="a\0"),
    "order": lambda manifest, arrays: manifest["volumes"][-1]["z_mm"].reverse(),
    "length": lambda manifest, arrays: manifest["volumes"][-1]["z_mm"].pop(),
    "position": lambda manifest, arrays: manifest["volumes"][-1]["annotations"][0].update(position=7),
    "projection": lambda manifest, arrays: arrays.update({"model/0/mean": np.zeros(3, np.float32)}),
    "pickle": lambda manifest, arrays: arrays.update({"model/0/mean": np.array([{}])}),
    "missing": lambda manifest, arrays: arrays.pop("model/0/components"),
}


def test_import_rejects_corrupt_atlas_and_stores_nothing(
    phantoms, postgres, empty_template, tmp_path, monkeypatch
):
    phantoms.model.export(valid_path := tmp_path / "valid.npz")
    for name, corrupt in CORRUPTIONS.items():
        arrays = dict(np.load(valid_path))
        corrupt(manifest := json.loads(arrays["manifest"].tobytes()), arrays)
        np.savez(
            tmp_path / name, **arrays | {"manifest": np.frombuffer(json.dumps(manifest).encode(), np.uint8)}
        )
    (tmp_path / "truncated.npz").write_bytes(valid_path.read_bytes()[:-50])
    (tmp_path / "empty.npz").touch()
    with postgres.create_database(source_url=empty_template) as url, ctloc_db.connect(url) as other_client:
        for name in [*CORRUPTIONS, "truncated", "empty", "absent"]:
            with pytest.raises(CtlocError, match="atlas"):
                other_client.model.import_(tmp_path / f"{name}.npz")
        monkeypatch.setattr("ctloc_db.inference.atlas_validation.MAX_ATLAS_BYTES", 1000)
        with pytest.raises(CtlocError, match="unpacks to over"):
            other_client.model.import_(valid_path)
        assert (other_client.volumes(), other_client.model.list()) == ([], [])


@pytest.mark.parametrize("change", ["loop", "other library", "weights in a file", "function", "huge input"])
def test_check_network_allows_only_arithmetic(change):
    onnx = pytest.importorskip("onnx")
    first_network, *other_networks = unpack_networks(np.load(starter.ATLAS)["model/0/weights"].tobytes())
    network = onnx.load_from_string(first_network)
    check_network(pack_networks([first_network, *other_networks]))
    match change:
        case "loop":
            network.graph.node[-1].op_type = "Loop"
        case "other library":
            network.graph.node[-1].domain = "ai.onnx.contrib"
        case "weights in a file":
            onnx.external_data_helper.set_external_data(network.graph.initializer[0], "weights.bin")
        case "function":
            network.functions.add().name = "Relu"
        case "huge input":
            network.graph.input[0].type.tensor_type.shape.dim[3].dim_value = 100_000
    for networks in ([network.SerializeToString()], [*other_networks, network.SerializeToString()]):
        with pytest.raises(CtlocError, match="arithmetic"):
            check_network(pack_networks(networks))
