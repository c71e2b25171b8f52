import pytest

from ctloc_db import Reason, Result


@pytest.mark.parametrize("reason", Reason)
def test_refusal_fails_for_every_reason(reason):
    assert Result(source="scan", status="refused", reason=reason).failed


def test_skipped_file_fails_only_if_possibly_ct():
    assert not Result(source="report", status="skipped", reason=Reason.NOT_CT).failed
    assert Result(source="scan", status="skipped", reason=Reason.UNREADABLE).failed
