"""How the transformers and encoders are held, updated and run."""
