"""Training the general gate. Only `network` and `fitting` need PyTorch."""
