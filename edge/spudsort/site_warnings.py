"""Find the missing safety signals and the implausible values in a valid site file."""

from spudsort.config.site import Site
from spudsort.site_loader import find_uncovered_lanes_mm

MAX_PLAUSIBLE_VALVE_DELAY_MS = 40  # ejector valves switch in 5 to 30 ms
MISSING_SIGNAL_CONSEQUENCES = {
    "guard_pin": "pending shots still fire after the guard has been opened",
    "air_pin": "rejects are recorded as ejected while the air supply is off",
    "heartbeat_pin": "no watchdog relay cuts the valves' power if the computer hangs with a valve open",
    "feed_permit_pin": "a fault cannot stop the feed, and tubers pass unsorted",
}


def find_site_warnings(site: Site) -> list[str]:
    """Return one message for each setting of `site` that permits sorting but needs attention."""
    warnings = [
        f"signals.{key} is not set, so {consequence}. Wire the signal and set its pin."
        for key, consequence in MISSING_SIGNAL_CONSEQUENCES.items()
        if getattr(site.signals, key) is None
    ]
    for key in ("open_ms", "close_ms"):
        slow_ejectors = [ejector for ejector in site.ejectors if getattr(ejector, key) > MAX_PLAUSIBLE_VALVE_DELAY_MS]
        if slow_ejectors:
            max_delay_ms = max(getattr(ejector, key) for ejector in slow_ejectors)
            pins = ", ".join(str(ejector.pin) for ejector in slow_ejectors)
            warnings.append(
                f"ejectors[].{key} is up to {max_delay_ms:g} (pins: {pins}), over the plausible limit of "
                f"{MAX_PLAUSIBLE_VALVE_DELAY_MS} ms. Check the valves, the air pressure, x_mm and "
                "camera.stamp_delay_ms, then run: spudsort-calibrate ejectors"
            )
    if site.camera.size_px is None:
        warnings.append("camera.size_px is not set. Set it before running a real camera.")
    warnings += [
        f"No ejector reaches y = {low_mm:g} to {high_mm:g} mm, so rejects in that range will stay on the belt."
        for low_mm, high_mm in find_uncovered_lanes_mm(site)
    ]
    return warnings
