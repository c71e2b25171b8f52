"""SQL and Python parse ranges identically."""

import psycopg
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ctloc_db import UsageError
from ctloc_db.anatomy.ranges import RANGE_SPELLINGS, parse_range

QUERY = """SELECT ctloc.body_range(%(text)s), ctloc.body_range(%(text)s, true),
                  ctloc.named_organs(%(text)s), ctloc.regions_organs(%(text)s)"""


@pytest.fixture
def connection(empty_client):
    with psycopg.connect(empty_client.url, autocommit=True, options="-c role=ctloc_reader") as connection:
        yield connection


def parse_in_python(text):
    try:
        parsed = parse_range(text)
    except UsageError:
        return None
    heights_mm = [parsed.low_mm, parsed.high_mm, parsed.core_low_mm, parsed.core_high_mm]
    expected_mm = pytest.approx(heights_mm if parsed.has_heights else [], abs=1e-5)
    return expected_mm, set(parsed.organs), set(parsed.implied_organs)


def parse_in_sql(connection, text):
    try:
        extent, core, organs, regions_organs = connection.execute(QUERY, {"text": text}).fetchone()
    except psycopg.errors.InvalidParameterValue:
        return None
    positions = [] if extent.isempty else [extent.lower, extent.upper, core.lower, core.upper]
    return [float(position) * 1700 for position in positions], set(organs), set(regions_organs)


@st.composite
def mutate_spelling(draw):
    """A spelling in any letter case, with up to two inserted characters, which may invalidate it."""
    is_vertebra = draw(st.booleans())
    text = draw(st.sampled_from([key for key in RANGE_SPELLINGS if key.isalpha() != is_vertebra]))
    for character in draw(st.lists(st.sampled_from(" -_./\t\u00a0\u2013s01é\uff13"), max_size=2)):
        index = draw(st.integers(0, len(text)))
        text = text[:index] + character + text[index:]
    return draw(st.sampled_from([str.lower, str.upper, str.title]))(text)


def test_sql_and_python_parse_all_spellings_identically(connection):
    for spelling in RANGE_SPELLINGS:
        assert parse_in_sql(connection, spelling) == parse_in_python(spelling) is not None, spelling


def test_sql_and_python_accept_and_reject_same_ranges(connection):
    numbers = st.from_regex(r" ?[+-]?[01]{0,2}[.,]?[0-9]{0,3}([eE]-?[0-9])? ?", fullmatch=True)

    @settings(max_examples=200, derandomize=True, deadline=None, database=None)
    @given(st.lists(mutate_spelling() | numbers, min_size=1, max_size=2).map(":".join))
    @example("kidney:Th12")
    @example("T1-2")
    @example("knee joint")
    def assert_same_result(text):
        assert parse_in_sql(connection, text) == parse_in_python(text)

    assert_same_result()
