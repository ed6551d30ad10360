"""Read model directories, and run their int8 networks under LiteRT."""
