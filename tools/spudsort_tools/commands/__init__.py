"""One module per subcommand. Keras and TensorFlow are imported only when a subcommand needs them."""
