"""gradrace's rules as `torch.optim` optimizers."""
