"""The inspector's input and output layout. Imports no training library, so that data workers can use it."""

from spudsort.labels import DEFECTS, SKIN_DEFECTS

SIDE_PX = 128  # edge length of the input crop
MAP_PX = 32  # edge length of each segmentation map
FEATURE_PX = 8  # edge length of the feature map
CROP_MARGIN = 1.2  # the crop's edge length, divided by the longer edge of the tuber's box
DEFECTIVE = "defective"
LABELS = (DEFECTIVE, *DEFECTS)
MAPS = ("outline", *SKIN_DEFECTS)
TARGET_COUNT = len(LABELS) + MAP_PX * MAP_PX * len(MAPS)
UNKNOWN = -1.0  # a label or map value that is excluded from the loss and from metrics
