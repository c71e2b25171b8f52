import pytest

from ctloc_db import UsageError
from tests.support.ingestion import LANDMARKS, get_statuses, list_archive, write_phantom_series
from tests.support.phantom import make_datasets, make_phantom


def test_methods_coerce_valid_arguments_and_reject_invalid_types(phantoms, tmp_path):
    first, second, third = phantoms.index(
        [write_phantom_series(tmp_path / str(seed), seed, PatientID=f"471{seed}") for seed in range(3)]
    )
    assert [match.volume for match in phantoms.find(touches=(0, 1), patient=4710)] == [first.volume]
    assert len(phantoms.open_volume(str(first.volume))) == len(phantoms.stored_location(first).slices) == 12
    for call in (
        lambda: phantoms.forget(True),
        lambda: phantoms.forget(patient=["a"]),
        lambda: phantoms.open_volume(None),
        lambda: phantoms.index(7),
        lambda: phantoms.find("t12", limit="3"),
        lambda: phantoms.add(make_phantom(), landmarks=LANDMARKS),
        lambda: phantoms.add(tmp_path, markups=1),
        lambda: phantoms.fetch(first, range="t12", out=None),
    ):
        with pytest.raises(UsageError):
            call()
    assert phantoms.forget([first.volume, second], patient=4712).volumes == [
        first.volume,
        second.volume,
        third.volume,
    ]
    assert list_archive(phantoms) == []

    images = make_datasets(make_phantom(seed=5))
    assert (
        get_statuses(phantoms.add(images, landmarks=LANDMARKS) + phantoms.add(images[0], landmarks={0.6: 0}))
        == ["added"] * 2
    )
    for index, (source, expected_count) in enumerate([(images, 12), (images[0], 1)]):
        (fetched,) = phantoms.fetch(source, range=(0, 1), out=tmp_path / f"out-{index}")
        assert fetched.slice_count == expected_count
