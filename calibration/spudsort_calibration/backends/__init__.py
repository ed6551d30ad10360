"""Sources of frames and valves for the wizard: hardware, recorded or simulated."""
