"""Train conditional score models, steer them, and learn which guidance is best."""

import lazy_loader

# Names come from __init__.pyi on first use, so that the command line starts without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
