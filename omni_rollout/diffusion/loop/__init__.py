"""The denoising loop on a worker. Start with denoiser.py."""
