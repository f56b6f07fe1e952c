"""Activation patching, sparse controllers and model merging on one `HookedTransformer`."""

import os

import lazy_loader

from interp_audit.version import VERSION

# The hub's clients read these on import, and report usage by default.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")

__version__ = VERSION
# __init__.pyi lists the public names. Each is imported on first use, so `--help` is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
