"""Run the int8 accuracy gate on built-in detectors, against their float weights. Exit with status 1 on a violation.

python benchmarks/builtin_gate.py TEST_CUTOUTS MODEL_NAME...
"""

import json
import sys
from pathlib import Path

from spudsort.inference.model_files import read_model_bundle
from spudsort_tools.quantization.accuracy_gate import AccuracyLimits, find_limit_violations
from spudsort_tools.quantization.detector import compare_float_and_int8
from spudsort_tools.training.data import SYNTHETIC_TEST_SIZE_PX, load_synthetic_test_set
from spudsort_tools.training.initialization import load_trained_network
from spudsort_tools.training.run_config import locate_weights

SCENE_COUNT = 500


def main() -> None:
    cutout_directory, *model_names = map(Path, sys.argv[1:])
    test_set = load_synthetic_test_set(cutout_directory, SCENE_COUNT, SYNTHETIC_TEST_SIZE_PX, 0)
    violation_count = 0
    for model_name in model_names:
        float_network = load_trained_network(locate_weights(model_name))
        metrics = compare_float_and_int8(float_network, read_model_bundle(model_name), test_set)
        violations = find_limit_violations(
            metrics["float"]["ap50"], metrics["int8"]["ap50"], metrics["changed_pct"], AccuracyLimits()
        )
        print(json.dumps({"model": str(model_name), "violations": violations} | metrics), flush=True)
        violation_count += len(violations)
    sys.exit(1 if violation_count else 0)


if __name__ == "__main__":
    main()
