"""Listing studies by date, against a simulated server that caps its results."""

from datetime import date, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctloc_db.arguments import ALL_DATES, Period
from ctloc_db.errors import RefusalError, UsageError
from ctloc_db.imaging.sources.dates import MIN_RESULT_CAP, SearchResult, list_studies

START_DATE = date(2020, 1, 1)


def make_study(index, day, minute):
    return {
        "StudyInstanceUID": str(index),
        "StudyDate": "" if day is None else f"{START_DATE + timedelta(day):%Y%m%d}",
        "StudyTime": f"{minute // 60:02}{minute % 60:02}30.25",
    }


def make_find_function(studies, cap, cap_mode="silent", ignored_keys=()):
    queries = []

    def is_in_range(value, range_text):
        bounds = range_text.split("-")
        return not value or bounds[0] <= value <= bounds[-1]  # in DICOM, an empty value matches

    def find(keys):
        queries.append(keys)
        assert len(queries) < 2000
        rows = [
            row
            for row in studies
            if all(is_in_range(row[key], keys[key]) for key in keys.keys() - set(ignored_keys))
        ]
        is_truncated = len(rows) > cap and cap_mode != "silent"
        return SearchResult([] if is_truncated and cap_mode == "fails" else rows[:cap], is_truncated)

    return find


@given(
    study_count=st.integers(0, 200),
    day_count=st.sampled_from([1, 3, 4000]),
    cap=st.sampled_from([MIN_RESULT_CAP, 50, 1000]),
    cap_mode=st.sampled_from(["silent", "warns", "fails"]),
    day_offsets=st.sampled_from([(None, None), (1, None), (None, 1), (0, 0)]),
    random=st.randoms(use_true_random=True),
)
def test_every_study_in_period_is_listed_once(study_count, day_count, cap, cap_mode, day_offsets, random):
    random.seed(study_count)
    study_days = [random.randrange(day_count) for _ in range(study_count)]
    studies = [make_study(index, day, random.randrange(1440)) for index, day in enumerate(study_days)]
    period = Period(*(None if offset is None else START_DATE + timedelta(offset) for offset in day_offsets))
    expected = [index for index, day in enumerate(study_days) if START_DATE.toordinal() + day in period.days]
    assert sorted(map(int, list_studies(period, make_find_function(studies, cap, cap_mode)))) == expected


@pytest.mark.parametrize("cap_mode", ["silent", "warns"])
def test_truncated_day_is_reported_after_other_studies(cap_mode):
    studies = [make_study(index, 0, index) for index in range(30)] + [make_study("last", 9, 0)]
    actual = []
    with pytest.raises(RefusalError, match="more studies on 2020-01-01"):
        actual.extend(
            list_studies(ALL_DATES, make_find_function(studies, 25, cap_mode, ignored_keys=["StudyTime"]))
        )
    assert len(actual) == 26 and "last" in actual


@given(study_count=st.integers(3, 60), can_skip=st.booleans(), random=st.randoms(use_true_random=True))
def test_damaged_studies_are_isolated_by_date_and_time(study_count, can_skip, random):
    random.seed(study_count)
    studies = [make_study(index, random.randrange(5), index) for index in range(study_count)]
    damaged, find_all = random.sample(studies, 3), make_find_function(studies, 1000)

    def find(keys):
        rows = find_all(keys).rows
        intact = [row for row in rows if row not in damaged]
        if can_skip:
            return SearchResult(intact, False, len(rows) - len(intact))
        return SearchResult(rows, False) if intact == rows else SearchResult([], True)

    results = list(list_studies(ALL_DATES, find))
    expected = {row["StudyInstanceUID"] for row in studies if row not in damaged}
    assert {result for result in results if isinstance(result, str)} == expected
    failed_rows = [
        row for result in results if not isinstance(result, str) for row in find_all(result.keys).rows
    ]
    assert sorted(failed_rows, key=str) == sorted(damaged, key=str)


def test_failing_time_searches_do_not_truncate_listing():
    find_all = make_find_function([make_study(index, 0, index) for index in range(30)], 1000)
    results = list_studies(
        ALL_DATES, lambda keys: SearchResult([], True) if "StudyTime" in keys else find_all(keys)
    )
    assert sorted(map(int, results)) == list(range(30))


def test_undated_studies_are_listed_only_without_period():
    find = make_find_function(
        [make_study(index, None, 0) for index in range(40)] + [make_study("dated", 0, 0)], 1000
    )
    assert len(list(list_studies(ALL_DATES, find))) == 41
    assert list(list_studies(Period(since=START_DATE), find)) == ["dated"]


def test_listing_handles_ignored_dates_and_rejected_searches():
    studies = [make_study(index, index // 30, index) for index in range(60)]
    assert (
        len(
            list(
                list_studies(
                    Period(until=START_DATE), make_find_function(studies, 1000, ignored_keys=["StudyDate"])
                )
            )
        )
        == 30
    )

    def reject_time_queries(keys):
        if "StudyTime" in keys:
            raise RefusalError("not-found", "HTTP 400")
        return make_find_function(studies, 1000)(keys)

    assert len(list(list_studies(Period(until=START_DATE), reject_time_queries))) == 30
    with pytest.raises(RefusalError, match="narrowest"):
        list(list_studies(ALL_DATES, lambda keys: SearchResult([], True)))
    with pytest.raises(UsageError):
        Period(START_DATE + timedelta(1), START_DATE)
