import pytest

from ctloc_db.anatomy.names import LANDMARK_SPELLINGS
from ctloc_db.anatomy.organ_names import parse_organ
from ctloc_db.anatomy.organs import KNOWN_ORGANS, ORGAN_BY_SPELLING, suggest_organ
from ctloc_db.errors import UsageError


def test_each_spelling_names_one_organ_and_no_landmark():
    for name, spec in KNOWN_ORGANS.items():
        assert {ORGAN_BY_SPELLING[spelling] for spelling in spec.iter_spellings()} == {name}
    assert not ORGAN_BY_SPELLING.keys() & LANDMARK_SPELLINGS.keys()


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        ("bladder", ["urinary_bladder", "Urinary bladder", "BLADDER"]),
        ("thyroid", ["thyroid_gland", "Glnd_Thyroid"]),
        ("parotids", ["Parotid_L", "parotid_gland_right", "left parotid gland"]),
        ("brainstem", ["BrainStem", "brain stem"]),
        ("aortic_arch", ["Aortic arch", " aortic-arch ", "AORTIC_ARCH"]),
        ("schilddrüse", ["Schilddrüse"]),
        ("my_pancreas", ["my pancreas"]),
        ("ureters", ["Ureters"]),
    ],
)
def test_parses_synonyms_and_site_names(expected, spellings):
    assert {parse_organ(spelling) for spelling in spellings} == {expected}


def test_reuses_the_stored_spelling_of_a_site_organ():
    assert parse_organ("AorticArch", ["aortic_arch"]) == "aortic_arch"
    assert suggest_organ("aortic_arc", ["aortic_arch"]) == "aortic_arch"


@pytest.mark.parametrize(
    ("message", "names"),
    [
        ("mean heart", ["hart", "haert", "hearth"]),
        ("mean pancreas", ["pancrease", "pankreaz"]),
        ("mean prostate", ["prostrate"]),
        ("2 to 40", ["", "x", "x" * 41, "a:b", "0.5", "1st", "=cmd()", "DOE^JANE", "a/b", "x'; --"]),
        ("reserved", ["T12", "chest", "Lumbar spine", "femoral heads", "hip", "NaN", "L6"]),
        ("not an organ", ["GTV", "PTV_70", "CTVn", "BODY", "CouchSurface", "Ring 1", "SpinalCord_PRV05"]),
    ],
)
def test_rejects_invalid_names(message, names):
    for name in names:
        with pytest.raises(UsageError, match=message):
            parse_organ(name)
