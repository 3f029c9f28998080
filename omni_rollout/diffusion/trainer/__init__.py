"""What runs in a trainer's process, on diffusers' modules."""
