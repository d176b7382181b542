"""Random ops that give the values of eager PyTorch."""
