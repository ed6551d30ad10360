"""List and validate the GPIO pins that a site uses."""

from spudsort.config.site import Site
from spudsort.config.yaml_loader import ConfigErrors, KeyPath, format_key_path
from spudsort.hardware.pins import PI_CHIPS, PinPlan

PI_HEADER_PINS = range(28)
PINS_HIGH_AT_BOOT = {*range(9), 14, 15}  # 0 to 8 are pulled up, and the serial console drives 14 and 15 high


def build_pin_plan(site: Site) -> PinPlan:
    return PinPlan(
        driver=site.valves.driver,
        valves=tuple(ejector.pin for ejector in site.ejectors),
        chip=site.valves.chip,
        active_low=site.valves.active_low,
        heartbeat=site.signals.heartbeat_pin,
        feed_permit=site.signals.feed_permit_pin,
        air=site.signals.air_pin,
        guard=site.signals.guard_pin,
    )


def get_used_pins(site: Site) -> set[int]:
    return {*_get_output_pins(site).values(), *_get_input_pins(site).values()}


def find_pin_conflicts(site: Site) -> ConfigErrors:
    """Yield an error for each key of `site` whose pin an earlier key uses."""
    first_key_paths: dict[int, KeyPath] = {}
    for key_path, pin in (_get_output_pins(site) | _get_input_pins(site)).items():
        if first_key_paths.setdefault(pin, key_path) != key_path:
            yield key_path, f"is {pin}, which {format_key_path(first_key_paths[pin])} uses too. Assign distinct pins."


def find_free_output_pins(site: Site) -> list[int] | None:
    """Return the unused pins that stay low while a Pi boots. None for other boards, and with `valves.active_low`."""
    if not _is_raspberry_pi(site) or site.valves.active_low:
        return None
    return sorted(set(PI_HEADER_PINS) - PINS_HIGH_AT_BOOT - get_used_pins(site))


def find_wiring_errors(site: Site) -> ConfigErrors:
    """Yield the errors of `site` that matter only on real hardware: unsupported drivers, and invalid or unsafe pins."""
    valves = site.valves
    free_pins = find_free_output_pins(site)
    if valves.driver == "gpiozero" and valves.active_low:
        yield ("valves", "active_low"), "needs 'driver: gpiod'. gpiozero would briefly open every valve at startup."
    if valves.driver == "gpiozero" and not _is_raspberry_pi(site):
        yield ("valves", "chip"), "is not a Raspberry Pi's chip, and gpiozero supports no other. Set 'driver: gpiod'."
    if site.camera.pipeline and site.camera.source != "gstreamer":
        yield ("camera", "pipeline"), "applies only to GStreamer. Set 'source: gstreamer', or remove it."
    output_pins = _get_output_pins(site)
    for key_path, pin in (output_pins | _get_input_pins(site)).items():
        if _is_raspberry_pi(site) and pin not in PI_HEADER_PINS:
            yield key_path, f"is {pin}, which is not on a Pi's header. Give its BCM number, from 0 to 27."
        elif free_pins is not None and key_path in output_pins and pin in PINS_HIGH_AT_BOOT:
            pin_list = f": {', '.join(map(str, free_pins))}" if free_pins else ""
            yield (
                key_path,
                f"is {pin}, which is high while a Pi boots, and would activate the output. Use another pin; "
                f"{len(free_pins)} safe pins are free{pin_list}.",
            )


def _is_raspberry_pi(site: Site) -> bool:
    return site.valves.chip is None or site.valves.chip in PI_CHIPS


def _get_output_pins(site: Site) -> dict[KeyPath, int]:
    ejector_pins: dict[KeyPath, int] = {
        ("ejectors", index, "pin"): ejector.pin for index, ejector in enumerate(site.ejectors)
    }
    return ejector_pins | _get_signal_pins(site, "heartbeat_pin", "feed_permit_pin")


def _get_input_pins(site: Site) -> dict[KeyPath, int]:
    channels = {"pin": site.encoder.pin, "pin_b": site.encoder.pin_b} if site.encoder else {}
    encoder_pins: dict[KeyPath, int] = {("encoder", key): pin for key, pin in channels.items() if pin is not None}
    return _get_signal_pins(site, "air_pin", "guard_pin") | encoder_pins


def _get_signal_pins(site: Site, *keys: str) -> dict[KeyPath, int]:
    return {("signals", key): pin for key in keys if (pin := getattr(site.signals, key)) is not None}
