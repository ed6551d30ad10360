"""Check that the host and Arm replays of one clip have the same tubers, grades and valve pulses.

Usage: compare.py HOST_JSON ARM_JSON
"""

import json
import sys
from pathlib import Path

host_result, arm_result = (json.loads(Path(name).read_text()) for name in sys.argv[1:])
assert len(host_result["tubers"]) == len(arm_result["tubers"]) > 0
assert len(host_result["pulses"]) == len(arm_result["pulses"]) > 0


def compute_distance_mm(first_tuber, second_tuber):
    return max(abs(first_tuber["x_mm"] - second_tuber["x_mm"]), abs(first_tuber["y_mm"] - second_tuber["y_mm"]))


def sort_pulses(result):
    return sorted(result["pulses"], key=lambda pulse: (pulse["pin"], pulse["on_s"]))


max_position_error_mm = 0.0
for host_tuber in host_result["tubers"]:
    arm_tuber = min(
        arm_result["tubers"],
        key=lambda tuber: compute_distance_mm(host_tuber, tuber) + 1000 * abs(host_tuber["t_s"] - tuber["t_s"]),
    )
    for key in ("grade", "ejected"):
        assert arm_tuber[key] == host_tuber[key], (host_tuber, arm_tuber)
    max_position_error_mm = max(max_position_error_mm, compute_distance_mm(host_tuber, arm_tuber))

max_time_error_s = 0.0
for host_pulse, arm_pulse in zip(sort_pulses(host_result), sort_pulses(arm_result), strict=True):
    assert host_pulse["pin"] == arm_pulse["pin"]
    for key in ("on_s", "off_s"):
        max_time_error_s = max(max_time_error_s, abs(host_pulse[key] - arm_pulse[key]))

assert max_position_error_mm <= 2, max_position_error_mm
assert max_time_error_s <= 0.002, max_time_error_s
print(
    f"Arm matches the host on {len(arm_result['tubers'])} tubers, "
    f"within {max_position_error_mm:.1f} mm and {1000 * max_time_error_s:.2f} ms."
)
