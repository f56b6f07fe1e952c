from .api.align import align as align
from .api.audit import audit as audit
from .api.compose import compose as compose
from .api.compose import inspect as inspect
from .api.evaluate import eval as eval
from .api.fit import fit as fit
from .api.generate import generate as generate
from .api.merge import merge as merge
from .api.patch import patch as patch
from .api.repl import repl as repl
from .api.report import report as report
from .api.robustness import robustness as robustness
from .controllers.controller import Controller as Controller
from .errors import InputError as InputError
from .hooks.engine.core import Engine as Engine
from .hooks.interventions import Capture as Capture
from .hooks.interventions import Replace as Replace
from .hooks.interventions import Run as Run
from .hooks.interventions import Scale as Scale
from .hooks.interventions import Site as Site
from .hooks.model import HookedTransformer as HookedTransformer
from .patching.activation.handoff import compare_handoffs as compare_handoffs
from .reports.load import load_result as load_result

__version__: str
__all__: list[str]
