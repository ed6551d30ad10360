from spudsort.config.site import SCENE_NAMES
from spudsort.emulator.scenarios import SCENARIOS


def test_site_schema_lists_every_emulator_scene():
    assert tuple(SCENARIOS) == SCENE_NAMES
