"""The commissioning steps. Each module's `run_step` prompts the technician, measures, and updates the site draft."""

STEP_NAMES = ("machine", "picture", "lens", "geometry", "speed", "ejectors", "page", "verdict")
STEP_PREREQUISITES = {
    "picture": ("machine",),
    "lens": ("machine",),
    "geometry": ("machine", "lens"),
    "speed": ("machine", "geometry"),
    "ejectors": ("machine", "geometry", "speed"),
    "verdict": STEP_NAMES[:-2],
}
OPTIONAL_STEPS = ("page", "verdict")  # these use no camera or pins, and a site file is complete without them
