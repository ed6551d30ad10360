"""The wizard's closing output: a summary of the site file, and the next command to run."""

import shlex
from collections import Counter
from pathlib import Path

from spudsort.config.site import Site


def summarize_site(site: Site) -> list[str]:
    """Return one line for each group of settings in `site` that a technician can check against the machine."""
    camera = site.camera
    belt = site.belt
    frame_size = " at {}×{}".format(*camera.size_px) if camera.size_px else ""
    ejector_counts = Counter((ejector.bank, round(ejector.x_mm)) for ejector in site.ejectors)
    signal_pins = [f"{name} {pin}" for name, pin in site.signals if pin is not None]
    rows = {
        "camera": f"{camera.source}{frame_size}, {site.geometry.camera_mm[2]:.0f} mm above the belt",
        "belt": f"{belt.width_mm:.0f} mm wide, {belt.speed_mm_s:.0f} mm/s, {'rollers' if belt.rollers else 'flat'}",
        "encoder": f"pin {site.encoder.pin}, {site.encoder.mm_per_count:.4g} mm per count" if site.encoder else "none",
        "ejectors": "; ".join(f"{count} to {bank} at {x_mm} mm" for (bank, x_mm), count in ejector_counts.items()),
        "valves": f"{site.valves.driver}, active {'low' if site.valves.active_low else 'high'}",
        "signals": ", ".join(signal_pins) or "none",
        "web": f"{site.web.host}, port {site.web.port}",
    }
    return [f"  {name:10}{description}" for name, description in rows.items()]


def format_run_command(site_path: Path, state_directory: Path | None) -> str:
    """Return the shell command that sorts with `site_path`. `state_directory` is None for the default."""
    state_option = ["--state", str(state_directory)] if state_directory else []
    return shlex.join(["spudsort", "run", "--site", str(site_path), *state_option])
