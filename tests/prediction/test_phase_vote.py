import pytest

from ctloc_db.anatomy.phases import PhaseExample
from ctloc_db.prediction.phase_vote import PhaseClassifier

TYPICAL_HU = {
    "non_contrast": {
        "aorta": 42,
        "heart": 45,
        "liver": 55,
        "spleen": 48,
        "portal_vein": 50,
        "renal_pelves": 40,
    },
    "arterial": {
        "aorta": 290,
        "heart": 300,
        "liver": 72,
        "spleen": 110,
        "portal_vein": 110,
        "renal_pelves": 150,
    },
    "portal_venous": {
        "aorta": 155,
        "heart": 160,
        "liver": 110,
        "spleen": 125,
        "portal_vein": 150,
        "renal_pelves": 150,
    },
}
EXAMPLES = [
    PhaseExample(f"patient {offset}", phase, {region: value + offset for region, value in hu.items()})
    for phase, hu in TYPICAL_HU.items()
    for offset in (-8, -3, 4, 9)
]


@pytest.mark.parametrize("phase", TYPICAL_HU)
@pytest.mark.parametrize("iodine_factor", [0.85, 1, 1.6])
def test_phase_does_not_depend_on_dose_or_tube_voltage(phase, iodine_factor):
    hu = {
        region: round(value + (iodine_factor - 1) * max(value - 50, 0))
        for region, value in TYPICAL_HU[phase].items()
    }
    assert PhaseClassifier(EXAMPLES).predict_phase(hu) == phase


@pytest.mark.parametrize(
    ("hu", "small_view", "expected"),
    [
        ({"aorta": 70, "liver": 70, "spleen": 62, "portal_vein": 72, "renal_pelves": 900}, False, "delayed"),
        (TYPICAL_HU["non_contrast"] | {"renal_pelves": 900}, False, "non_contrast"),  # bilateral stones
        (TYPICAL_HU["non_contrast"] | {"portal_vein": 300}, False, "non_contrast"),  # oral contrast
        (TYPICAL_HU["non_contrast"] | {"aorta": 90, "heart": 450}, False, "arterial"),  # pulmonary arteries
        (TYPICAL_HU["arterial"] | {"portal_vein": 300, "renal_pelves": 900}, False, "arterial"),  # both
        (TYPICAL_HU["non_contrast"] | {"heart": 350}, False, "unknown"),  # oral contrast in a hiatal hernia
        ({"aorta": 70}, False, "unknown"),
        ({"liver": 110}, False, "unknown"),
        ({"aorta": 200, "heart": 200}, False, "enhanced"),
        (TYPICAL_HU["arterial"], True, "enhanced"),
        (TYPICAL_HU["non_contrast"], True, "unknown"),
    ],
)
def test_rare_and_doubtful_scans(hu, small_view, expected):
    assert PhaseClassifier(EXAMPLES).predict_phase(hu, small_view) == expected


def test_labels_of_one_kind_give_unknown_and_an_identical_example_decides():
    hu = TYPICAL_HU["arterial"]
    assert (
        PhaseClassifier([]).predict_phase(hu) == PhaseClassifier(EXAMPLES[4:]).predict_phase(hu) == "unknown"
    )
    assert PhaseClassifier([*EXAMPLES, PhaseExample("new", "delayed", hu)]).predict_phase(hu) == "delayed"
