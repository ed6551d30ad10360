"""Train the detector and the inspector on synthetic scenes or labelled photos."""
