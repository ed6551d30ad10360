"""Desktop tools: data sets, synthetic data, networks, training, quantization and evaluation."""
