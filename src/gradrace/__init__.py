"""Race gradient descent optimizers over many learning rates at once."""
