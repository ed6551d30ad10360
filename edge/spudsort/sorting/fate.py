"""What the ejectors did with a graded tuber."""

from enum import Enum


class Fate(Enum):
    """The values are stored in the database. The last three are rejects that stayed on the belt."""

    PASSED = "passed"  # not rejected
    EJECTED = "ejected"  # all of its shots fired, or are still expected to
    LATE = "late"  # a shot could not fire in time
    UNREACHED = "unreached"  # the enabled ejectors of its bank do not cover its lane
    UNFIRED = "unfired"  # a pause, a fault, a shutdown or an uncertain belt position cancelled a shot
