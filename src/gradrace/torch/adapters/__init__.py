"""Takes the parts of a race from a Hugging Face `Trainer` or a `LightningModule`."""
