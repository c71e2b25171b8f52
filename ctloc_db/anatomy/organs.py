"""The known organs with their spellings, the syntax of a site's own organ names, and organ labels."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from ctloc_db.anatomy.names import normalise_name

ORGANS = ("lungs", "liver", "kidneys")  # a range may name these even if the atlas has no labels for them
ORGAN_EDGE_MM = 6.0  # the log odds of being inside an organ's end rise by 1 over this distance
MAX_ORGAN_NAME_LENGTH = 40

Coverage = Literal["whole", "partial", "unsure"]


@dataclass(frozen=True)
class OrganLabel:
    """The lowest and highest z of an organ in a volume. An end outside the volume is None."""

    low_z_mm: float | None
    high_z_mm: float | None

    def clip_ends(self, low_z_mm: float, high_z_mm: float) -> OrganLabel:
        """Sets each end outside [`low_z_mm`, `high_z_mm`] to None."""
        ends = (self.low_z_mm, self.high_z_mm)
        return OrganLabel(
            *(end if end is not None and low_z_mm <= end <= high_z_mm else None for end in ends)
        )


OrganLabels = Mapping[str, OrganLabel]


@dataclass(frozen=True)
class OrganSpec:
    """A known organ. Letter case, punctuation, a final "s" and the side do not matter in its spellings."""

    name: str
    synonyms: str = ""  # TotalSegmentator's, 3D Slicer's and TG-263's names, separated by spaces
    is_paired: bool = False
    is_optional: bool = False  # absent in one sex, or often removed
    is_small: bool = False  # under 1 ml
    min_length_mm: float = 0.0  # a shorter contour covers only a part of the organ

    def iter_spellings(self) -> Iterator[str]:
        for synonym in map(normalise_name, (self.name, *self.synonyms.split())):
            yield from (synonym, synonym.removesuffix("s") if synonym.endswith("s") else synonym + "s")


_ORGAN_SPECS = (
    OrganSpec("brain", "whole_brain", min_length_mm=50),
    OrganSpec("brainstem"),
    OrganSpec("cerebellum"),
    OrganSpec("pituitary", "pituitary_gland hypophysis", is_small=True),
    OrganSpec("optic_chiasm", "chiasm chiasma", is_small=True),
    OrganSpec("optic_nerves", "optic_nrv", is_small=True, is_paired=True),
    OrganSpec("eyes", "eyeball globe", is_paired=True),
    OrganSpec("lenses", "lens eye_lens", is_small=True, is_paired=True),
    OrganSpec("cochleae", "cochlea", is_small=True, is_paired=True),
    OrganSpec("skull", "bone_skull"),
    OrganSpec("mandible", "bone_mandible"),
    OrganSpec("oral_cavity", "cavity_oral"),
    OrganSpec("parotids", "parotid_gland", is_paired=True),
    OrganSpec("submandibular_glands", "glnd_submand submandibular", is_paired=True),
    OrganSpec("larynx"),
    OrganSpec("thyroid", "thyroid_gland glnd_thyroid", is_optional=True),
    OrganSpec("trachea", min_length_mm=60),
    OrganSpec("esophagus", "oesophagus", min_length_mm=140),
    OrganSpec("spinal_cord", "cord myelon", min_length_mm=300),
    OrganSpec("spinal_canal", min_length_mm=300),
    OrganSpec(
        "lungs",
        "total_lung lung_total whole_lung lung_upper_lobe lung_middle_lobe lung_lower_lobe",
        is_paired=True,
        min_length_mm=40,
    ),
    OrganSpec("heart", min_length_mm=20),
    OrganSpec("atrial_appendage", "atrial_appendage_left left_atrial_appendage left_auricular_appendage"),
    OrganSpec("breasts", is_paired=True, is_optional=True),
    OrganSpec("liver", min_length_mm=40),
    OrganSpec("gallbladder", is_optional=True),
    OrganSpec("spleen", is_optional=True),
    OrganSpec("pancreas"),
    OrganSpec("stomach"),
    OrganSpec("duodenum"),
    OrganSpec("small_bowel", "bowel_small small_intestine", min_length_mm=120),
    OrganSpec("colon", "bowel_large large_bowel large_intestine", min_length_mm=150),
    OrganSpec("rectum"),
    OrganSpec("adrenals", "adrenal_gland glnd_adrenal suprarenal_gland", is_paired=True),
    OrganSpec("kidneys", "total_kidney kidney_total both_kidneys", is_paired=True, min_length_mm=20),
    OrganSpec("bladder", "urinary_bladder"),
    OrganSpec("prostate", "prostate_gland", is_optional=True),
    OrganSpec("seminal_vesicles", "seminal_ves", is_paired=True, is_optional=True),
    OrganSpec("uterus", is_optional=True),
    OrganSpec("aorta", "a_aorta", min_length_mm=200),
    OrganSpec("pulmonary_artery", "a_pulmonary"),
    OrganSpec("pulmonary_veins", "v_pulmonary pulmonary_venous_system"),
    OrganSpec("brachiocephalic_trunk", "brachiocephalic_artery a_brachiocephls"),
    OrganSpec("brachiocephalic_veins", "v_brachioceph", is_paired=True),
    OrganSpec("subclavian_arteries", "subclavian_artery a_subclavian", is_paired=True),
    OrganSpec("common_carotid_arteries", "common_carotid_artery a_carotid", is_paired=True),
    OrganSpec("superior_vena_cava", "v_venacava_s svc"),
    OrganSpec("inferior_vena_cava", "v_venacava_i ivc", min_length_mm=120),
    OrganSpec("portal_vein", "portal_vein_and_splenic_vein portal_splenic_vein v_portal"),
    OrganSpec("iliac_arteries", "iliac_artery common_iliac_artery a_iliac", is_paired=True),
    OrganSpec("iliac_veins", "iliac_vena common_iliac_vein v_iliac", is_paired=True),
    OrganSpec("clavicles", "clavicula", is_paired=True),
    OrganSpec("scapulae", "scapula", is_paired=True),
    OrganSpec("humeri", "humerus", is_paired=True, min_length_mm=200),
    OrganSpec("sternum"),
    OrganSpec("ribs", "rib_cage", is_paired=True, min_length_mm=200),
    OrganSpec("costal_cartilages"),
    OrganSpec("sacrum"),
    OrganSpec(
        "hip_bones", "bone_pelvic pelvic_bone innominate_bone", is_paired=True
    ),  # "hip" is a range of the scale
    OrganSpec("femurs", "femora", is_paired=True, min_length_mm=300),
    OrganSpec("autochthon", "erector_spinae erector_spinae_muscle deep_muscle_of_back", is_paired=True),
    OrganSpec("iliopsoas", "iliopsoas_muscle", is_paired=True),
    OrganSpec("gluteus_maximus", "gluteus_maximus_muscle", is_paired=True),
    OrganSpec("gluteus_medius", "gluteus_medius_muscle", is_paired=True),
    OrganSpec("gluteus_minimus", "gluteus_minimus_muscle", is_paired=True),
)
KNOWN_ORGANS = {spec.name: spec for spec in _ORGAN_SPECS}
_UNSIDED_SPELLINGS = {spelling: spec.name for spec in _ORGAN_SPECS for spelling in spec.iter_spellings()}
# Every spelling of a known organ, as `normalise_name` normalises it. One side of a pair names the pair.
ORGAN_BY_SPELLING = _UNSIDED_SPELLINGS | {
    template.format(spelling): organ
    for spelling, organ in _UNSIDED_SPELLINGS.items()
    if KNOWN_ORGANS[organ].is_paired
    for template in ("left{}", "right{}", "{}left", "{}right", "{}l", "{}r")
}


def find_organ(text: str, site_organs: Iterable[str] = ()) -> str | None:
    """The known organ, or else the one of `site_organs`, that `text` spells; None if there is none."""
    key = normalise_name(text)
    return ORGAN_BY_SPELLING.get(key) or next(
        (organ for organ in site_organs if normalise_name(organ) == key), None
    )


def normalise_organ_name(text: str) -> str | None:
    """`text` in snake case, or None unless it is a letter followed by letters, digits and word separators."""
    name = re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", text).strip().casefold()).rstrip("_")
    return name if re.fullmatch(rf"[^\W\d_]\w{{1,{MAX_ORGAN_NAME_LENGTH - 1}}}", name) else None


def suggest_organ(text: str, site_organs: Iterable[str] = ()) -> str | None:
    """The known organ, or the one of `site_organs`, that `text` misspells; None if there is none."""
    key, words = normalise_name(text), re.findall(r"[^\W_]+", text.casefold())
    spellings = _UNSIDED_SPELLINGS | {normalise_name(organ): organ for organ in site_organs}
    for max_edit_count, min_length in ((1, 4), (2, 8)):
        for spelling, organ in spellings.items():
            # A name that adds a word, such as "heart_2", is intentional.
            is_candidate = len(spelling) >= min_length and spelling not in words
            if is_candidate and _is_within_edit_distance(key, spelling, max_edit_count):
                return organ
    return None


def _is_within_edit_distance(first: str, second: str, max_edit_count: int) -> bool:
    """An edit is an insertion, a deletion, a substitution or a transposition."""
    if abs(len(first) - len(second)) > max_edit_count:
        return False
    while first and first[:1] == second[:1]:
        first, second = first[1:], second[1:]
    if not first or not second:
        return True
    edits = [(first[1:], second), (first, second[1:]), (first[1:], second[1:])]
    if first[:2] == second[1::-1]:
        edits.append((first[2:], second[2:]))
    return max_edit_count > 0 and any(_is_within_edit_distance(*edit, max_edit_count - 1) for edit in edits)
