"""Resolve the `controller` argument of the public functions, and attach it to a model."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from interp_audit.controllers.controller import Controller
from interp_audit.controllers.model_signature import ModelMismatchError
from interp_audit.errors import InputError
from interp_audit.files import StrPath
from interp_audit.hooks.model import HookedTransformer
from interp_audit.reports.controller_report import ControllerReport

ControllerLike = StrPath | Controller | ControllerReport  # a report is from `fit` or `compose`


def resolve_controller(argument: ControllerLike) -> Controller:
    """Return the controller that `argument` is, holds, or is the path of."""
    if isinstance(argument, str | os.PathLike):
        return Controller.load(argument)
    if isinstance(argument, Controller):
        return argument
    if isinstance(argument, ControllerReport):
        return argument.controller
    raise InputError(
        "A controller must be a path, a Controller, or the result of fit or compose, got "
        f"{type(argument).__name__}."
    )


@dataclass(frozen=True)
class ControllerContext:
    """The optional controller of a job. Its file is read before any model is loaded."""

    controller: Controller | None = None
    allow_mismatch: bool = False

    @classmethod
    def from_argument(
        cls, argument: ControllerLike | None, allow_mismatch: bool
    ) -> ControllerContext:
        return cls(None if argument is None else resolve_controller(argument), allow_mismatch)

    def is_compatible(self, model: HookedTransformer) -> bool:
        """Return whether `attach` would accept the shape and weights of `model`."""
        if self.controller is None:
            return True
        try:
            self.controller.validate_model(model, self.allow_mismatch)
        except ModelMismatchError:
            return False
        return True

    def attach(self, model: HookedTransformer) -> AbstractContextManager[list[str]]:
        """Attach the controller, if any, inside a `with` block, which gets any mismatch notes."""
        if self.controller is None:
            return nullcontext([])
        return self.controller.attached(model, self.allow_mismatch)
