"""Results as terminal tables, CSV, figures and pages."""

import lazy_loader

# __init__.pyi lists the stored result classes. Some import PyTorch, so each loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
