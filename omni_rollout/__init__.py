"""A rollout engine for reinforcement learning on diffusion and multimodal models."""

import lazy_loader

# __init__.pyi lists the names. Most import torch or more, so each loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
