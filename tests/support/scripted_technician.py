"""Drive spudsort-calibrate through a pseudo-terminal with some wrong answers, and evaluate the resulting site file."""

import re
import sys
from dataclasses import replace

import numpy as np
import pexpect

from spudsort.emulator.conveyor import EmulatedConveyor
from spudsort.emulator.layout import ACTUAL_SPEED_RATIO, BELT_WIDTH_MM, FRAME_SIZE_PX
from spudsort.emulator.scenarios import Scenario
from spudsort.emulator.scoring import compute_sorting_metrics
from spudsort.geometry.camera_model import CameraModel
from spudsort.replay_runner import ReplayRunner

PROMPT_PATTERN = r"([^\r\n]*(?:\[[^\[\]\r\n]+\] $|Then press Enter\.|to stop\. $))"


def spawn_wizard(*arguments, cwd):
    """Start spudsort-calibrate with `arguments` on a pseudo-terminal, and return the pexpect child."""
    command = ["-m", "spudsort_calibration", *map(str, arguments)]
    child = pexpect.spawn(sys.executable, command, cwd=cwd, encoding="utf-8", timeout=120, dimensions=(50, 120))
    child.delaybeforesend = None
    return child


def strip_control_sequences(text):
    return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]|\r", "", text)


def answer_prompts(child, get_answer, until=None):
    """Send `get_answer(prompt)` at each prompt until `child` exits or a prompt contains `until`. Return the output."""
    output = ""
    pending_output = ""
    while True:
        try:
            pending_output += child.read_nonblocking(65536, child.timeout)
        except pexpect.EOF:
            child.close()
            return output + strip_control_sequences(pending_output)
        if match := re.search(PROMPT_PATTERN, strip_control_sequences(pending_output[-2000:])):
            output += strip_control_sequences(pending_output)
            pending_output = ""
            prompt = match[1]
            if until and until in prompt:
                return output
            child.sendline(get_answer(prompt))


class ScriptedTechnician:
    """Accepts the simulation's default answers, but answers one in ten wiring and hit questions wrongly."""

    def __init__(self, seed):
        self._rng = np.random.default_rng(seed)
        self._wrong_answer_flags = []
        self.shot_count = 0
        self.wrong_answer_count = 0

    def __call__(self, prompt):
        if "May the valves fire" in prompt:
            return "yes"
        if "how fast" in prompt:
            return "1,0"
        is_hit_question = "potato ejected" in prompt
        if not is_hit_question and "nozzle fired" not in prompt:
            return ""
        self.shot_count += is_hit_question
        self._wrong_answer_flags = self._wrong_answer_flags or list(self._rng.permutation(10) == 0)
        if not self._wrong_answer_flags.pop():
            return ""
        self.wrong_answer_count += 1
        correct_answer = re.search(r"\[(\w+)\] $", prompt)[1]
        if correct_answer.isdigit():
            return str(int(correct_answer) + (1 if correct_answer == "1" else -1))
        return "no" if correct_answer == "yes" else "yes"


def compute_origin_shift_mm(site, true_site):
    """Return the x shift that makes `site` agree with `true_site` at the image centre. The origin of x is arbitrary."""
    centre_px = np.divide(FRAME_SIZE_PX, 2)
    true_x_mm = CameraModel(true_site.geometry).to_plane(centre_px, 0)[0]
    measured_x_mm = CameraModel(site.geometry).to_plane(centre_px, 0)[0]
    return float(true_x_mm - measured_x_mm)


def align_origin(site, true_site):
    """Return `site` in the coordinates of `true_site`."""
    shift_mm = compute_origin_shift_mm(site, true_site)
    points = [point.model_copy(update={"mm": (point.mm[0] + shift_mm, point.mm[1])}) for point in site.geometry.points]
    camera_mm = (site.geometry.camera_mm[0] + shift_mm, *site.geometry.camera_mm[1:])
    ejectors = tuple(ejector.model_copy(update={"x_mm": ejector.x_mm + shift_mm}) for ejector in site.ejectors)
    return site.model_copy(
        update={
            "geometry": site.geometry.model_copy(update={"points": points, "camera_mm": camera_mm}),
            "ejectors": ejectors,
            "camera": site.camera.model_copy(update={"correction": None}),  # only SimulatedCamera has uneven lighting
        }
    )


def compute_max_position_error_mm(site, true_site):
    """Return the maximum error of `site` over the visible belt, at belt level and at a tuber's contour height."""
    measured_camera = CameraModel(align_origin(site, true_site).geometry)
    true_camera = CameraModel(true_site.geometry)
    grid_mm = np.dstack(np.meshgrid(np.arange(-900.0, 900, 10), np.linspace(0, BELT_WIDTH_MM, 25))).reshape(-1, 2)
    errors_mm = []
    for z_mm in (0, 25):
        grid_px = true_camera.project_points(grid_mm, z_mm)
        is_visible = ((grid_px >= 0) & (grid_px < FRAME_SIZE_PX)).all(axis=1)
        measured_mm = measured_camera.to_plane(grid_px[is_visible], z_mm)
        errors_mm += np.linalg.norm(measured_mm - grid_mm[is_visible], axis=1).tolist()
    return max(errors_mm)


def simulate_sorting(site, ground_truth, model, tuber_count):
    """Return the metrics of a sorter configured with `site`, on the machine that `ground_truth` describes."""
    true_site = ground_truth.site
    scenario = replace(
        Scenario(),
        speed_mm_s=ground_truth.speed_mm_s / ACTUAL_SPEED_RATIO,
        defect_fraction=1,
        rolling_fraction=0,
        belt_colour="blue",
    )
    conveyor = EmulatedConveyor(scenario, tuber_count, ground_truth.seed, true_site)
    runner = ReplayRunner(align_origin(site, true_site), model)
    for frame, exposed_at_s in conveyor.iter_frames():
        runner.process_frame(frame, exposed_at_s)
    runner.finish_replay()
    return compute_sorting_metrics(scenario, true_site, conveyor.trajectories, runner.tubers, runner.pulses)
