"""`spudsort run`: the sorting core, connected to the camera, the valves, the records and systemd."""
