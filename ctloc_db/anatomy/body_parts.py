"""Where the terms of `BodyPartExamined` lie, for the audit. They are those of DICOM PS3.16, Table L-1.

Terms that name no level (such as ARTERY and JOINT), a fetus or an animal's anatomy are left out.
"""

from typing import NamedTuple

from ctloc_db.anatomy.ranges import COMPOUND_REGIONS


class BodyPart(NamedTuple):
    terms: str  # separated by spaces
    regions: str | None  # a range of regions, of which a scan must show one
    needed: str | None = None  # the range beyond which a scan is too long, if not `regions`
    needs_all_regions: bool = False
    may_be_arm: bool = False  # an arm has no level, and can lie beside any region


BODY_PARTS = [
    *(BodyPart(name, name, needs_all_regions=True) for name in COMPOUND_REGIONS),
    BodyPart("wholebody", "chest:pelvis", "head:foot", needs_all_regions=True),
    BodyPart(
        "head 3rdventricle 4thventricle aca antcomma basilara cerebellum cerebhemisphere cerebrala cheek "
        "choroidplexus circleofwillis cornea eac ear endonasal eye eyelid face fontanel frontalsinus iac "
        "intracranial lacrimala latventricle mastoid maxilla mca nose ophthalmica opticcanal orbit pca "
        "poscomma scalp sclera sella skull thalamus tmj zygoma",
        "head",
    ),
    BodyPart("brain", "head", "brain"),
    BodyPart(
        "atlantoaxial atlantooccipital bulb carotid cca eca endonasopharynyx extjugv faciala ica intjugularv "
        "jaw linguala mandible mouth nasopharynx occiptalv occpitala parotid pharynx pharynxlarynx "
        "submandibular tongue vertebrala",
        "head:neck",
    ),
    BodyPart("neck hypopharynx larynx parathyroid supthyroida thyroid", "neck"),
    BodyPart("cspine", "neck", "cervical_spine"),
    BodyPart(
        "acjoint axilla axillarya axillaryv clavicle ctspine scapula scjoint shoulder subclaviana "
        "subclavianv supraclavicular trachea tracheabronchus",
        "neck:chest",
    ),
    BodyPart("endoesophageal esophagus", "neck:abdomen"),
    BodyPart(
        "chest antcardiacv aorticarch ascaorta azygosvein breast bronchus coronaryartery coronarysinus "
        "endocardiac heart innominatea innominatev intmammarya latrium lpulmonarya lsuppulmonaryv lventricle "
        "mediastinum parasternal pulmonarya pulmonaryv ratrium rpulmonarya rsuppulmonaryv rventricle sternum "
        "svc thoracicaorta thymus",
        "chest",
    ),
    BodyPart("lung", "chest", "lungs"),
    BodyPart("tspine", "chest", "thoracic_spine"),
    BodyPart("descaorta rib subcostal tlspine", "chest:abdomen"),
    BodyPart("aorta", "chest:pelvis"),
    BodyPart("antspinala back spinalcord spine", "neck:pelvis"),
    BodyPart(
        "abdomen abdominalaorta adrenal bileduct biliarytract celiaca commonbileduct duodenum endorenal "
        "epigastric flank gallbladder gastricv hepatica hepaticv infvenacava lhepaticv lhypochondriac "
        "llumbar lportalv lumbar lumbara luq midhepaticv morisonspouch pancbileduct pancreas pancreaticduct "
        "portalv renala renalv rhepaticv rhypochondriac rlumbar rportalv ruq sma spleen splenica splenicv "
        "stomach umbilical",
        "abdomen",
    ),
    BodyPart("liver", "abdomen", "liver"),
    BodyPart("kidney", "abdomen", "kidneys"),
    BodyPart("lspine", "abdomen", "lumbar_spine"),
    BodyPart(
        "appendix ascendingcolon colon comiliaca comiliacv descendingcolon endoureteric ileum infmesa "
        "jejunum largeintestine llq lsspine mesentrica mesentricv retroperitoneum rlq smallintestine "
        "transversecolon uprurinarytract ureter",
        "abdomen:pelvis",
    ),
    BodyPart(
        "pelvis anusrectumsigmd bladder bladderurethra buttock cervix coccyx culdesac endometrium endorectal "
        "endourethral endovaginal endovesical extiliaca extiliacv gluteal hypogastric iliaca iliacv ilium "
        "inguinal intiliaca linguinal ovary prostate rectum ringuinal semvesicle sigmoid sijoint sspine "
        "suprapubic urethra uterus vagina",
        "pelvis",
    ),
    BodyPart("hip", "pelvis", "hip"),
    BodyPart(
        "cfa cfv epididymis femorala femoralv lfemorala penilea penis perineum rfemorala scrotum sfj testis "
        "vulva",
        "pelvis:thigh",
    ),
    BodyPart("pelvislowextremt", "pelvis:knee", "pelvis:foot", needs_all_regions=True),
    BodyPart("thigh femur proffema proffemv sfa sfv", "thigh"),
    BodyPart("knee geniculara patella popliteala poplitealfossa poplitealv", "knee"),
    BodyPart("anttibiala calf fibula lowerleg peroneala postibiala tibia tibiafibula", "leg"),
    BodyPart("foot ankle calcaneus sesamoid toe", "foot"),
    # An angiogram of the legs starts in the abdomen.
    BodyPart("gsv leg lowerlimb saphenousv", "thigh:foot", "abdomen:foot"),
    BodyPart("extremity", "thigh:foot", "abdomen:foot", may_be_arm=True),
    BodyPart(
        "antecubitalv arm brachiala brachialv cephalicv elbow finger forearm hand humerus radiala radius "
        "radiusulna thumb ulna ulnara upperarm upperlimb wrist",
        None,
        may_be_arm=True,
    ),
]
