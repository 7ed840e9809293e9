"""One agent for discrete actions and one for continuous ones. Variants are composable settings.

The names in `__init__.pyi` load on first use, so that listing the settings needs no NumPy.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
