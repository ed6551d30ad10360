"""The names of the grades, the defects and the outlets."""

NORMAL = "normal"
PROTRUSION = "protrusion"
DEPRESSION = "depression"
IMBALANCE = "imbalance"
INJURY = "injury"
BLEMISHED = "blemished"
FOREIGN = "foreign"
CLASSES = (NORMAL, PROTRUSION, DEPRESSION, IMBALANCE, INJURY, BLEMISHED, FOREIGN)

UNDERSIZE = "undersize"
OVERSIZE = "oversize"
UNINSPECTED = "uninspected"  # detected, but not inspected well enough to be graded normal

DAMAGED = "damaged"
GREENING = "greening"
ROT = "rot"
BLACK_DOT = "black_dot"
COMMON_SCAB = "common_scab"
BLACK_SCURF = "black_scurf"
MALFORMATIONS = (PROTRUSION, DEPRESSION, IMBALANCE)
SKIN_DEFECTS = (DAMAGED, GREENING, BLACK_DOT, COMMON_SCAB, BLACK_SCURF, ROT)
DEFECTS = (*MALFORMATIONS, FOREIGN, *SKIN_DEFECTS)
UNNAMED = "unnamed"  # the reason for a taught head's reject that matches no named defect

WASTE = "waste"  # the bank of ejectors that removes rejects, unless a recipe names another
KEPT = "kept"  # the outlet at the end of the belt


def get_defect_grade(defect: str) -> str:
    """Return the grade for `defect`. The inspector distinguishes several defects within one class of the detector."""
    return INJURY if defect == DAMAGED else BLEMISHED if defect in (*SKIN_DEFECTS, UNNAMED) else defect
