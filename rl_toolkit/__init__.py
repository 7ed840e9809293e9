"""Value-based reinforcement learning on a compiled NumPy autodiff core.

The names in `__init__.pyi` load on first use, so that the command line starts quickly.
"""

import os

import lazy_loader

from rl_toolkit.aliases import install_import_hook

install_import_hook()

# Where Git has checked the links to agents/ and envs/ out as text files, look beside the package.
if os.path.isfile(os.path.join(__path__[0], "agents")):
    __path__.append(os.path.dirname(__path__[0]))

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# `import *` must not replace a user's own `agents` or `envs`.
__all__ = [x for x in _names if x not in ("__version__", "agents", "envs", "nn", "optim")]
