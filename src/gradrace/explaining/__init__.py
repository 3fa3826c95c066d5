"""Says what a trained model has learnt: which columns matter, how, and why a row gets its score."""
