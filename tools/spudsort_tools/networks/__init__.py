"""Detector and inspector networks and their losses, written in keras.ops so that any Keras backend can train them."""
