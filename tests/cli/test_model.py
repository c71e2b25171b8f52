from types import SimpleNamespace

import pytest

from ctloc_db.results import Score, Training


@pytest.mark.parametrize(("new_mm", "advice"), [(9.0, "To switch"), (11.0, "worse than old@1")])
def test_train_recommends_switch_only_to_better_model(empty_client, ctloc, monkeypatch, new_mm, advice):
    scores = Score("new@1", new_mm, 0, 0), Score("old@1", 10.0, 0, 0)
    training = Training(SimpleNamespace(default=False), "chest", 1, *scores)
    monkeypatch.setattr("ctloc_db.workflows.models.train.train_model", lambda *arguments, **options: training)
    assert advice in ctloc("model", "train").stdout.splitlines()[-1]
