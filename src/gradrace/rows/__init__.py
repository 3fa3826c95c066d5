"""Training rows as they are stored: dense, sparse or in chunks, and scaled as they are read."""
