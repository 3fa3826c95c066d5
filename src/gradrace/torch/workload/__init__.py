"""A user's model, loss and loaders, as both the race and the checks run them."""
