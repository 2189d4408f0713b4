"""What every layer may use: our errors, the handling of Ctrl-C, and the private names of PyTorch and ORT."""
