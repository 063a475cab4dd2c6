"""What the hooks of PyTorch-based trainers share. Importing this package imports no torch."""
