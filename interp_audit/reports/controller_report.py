"""The base class of the results of `fit` and `compose`, which can be used as controllers."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from pydantic import PrivateAttr

from interp_audit.controllers.controller import Controller
from interp_audit.errors import InputError
from interp_audit.outputs.inputs import InputFiles
from interp_audit.outputs.reservation import Output
from interp_audit.reports.base import Report

if TYPE_CHECKING:
    from interp_audit.hooks.model import HookedTransformer


class ControllerReport(Report):
    """A result that holds a controller. The controller is not part of its JSON."""

    _controller: Controller | None = PrivateAttr(None)

    def set_controller(self, controller: Controller) -> Self:
        self._controller = controller
        return self

    def finish_job(self, inputs: InputFiles, output: Output | None) -> Self:
        """Record `inputs` and the path of `output` in the controller too, then write `output`."""
        controller = replace(self.controller, inputs=inputs)
        if output:
            controller = replace(controller, name=str(output.path), path=output.path.absolute())
        self.set_controller(controller)
        return super().finish_job(inputs, output)

    @property
    def controller(self) -> Controller:
        """The fitted or composed controller. A result from `load_result` has none."""
        if self._controller is None:
            raise InputError(
                "A stored report contains no gates. Read the controller file with Controller.load."
            )
        return self._controller

    def attached(
        self, model: HookedTransformer, allow_mismatch: bool = False
    ) -> AbstractContextManager[list[str]]:
        """Apply the controller in every forward pass of `model` inside a `with` block.

        Args:
            model: The model that the controller was fitted on.
            allow_mismatch: Whether to accept a model with the same shape but different weights.

        Returns:
            The context manager of `Controller.attached`.
        """
        return self.controller.attached(model, allow_mismatch)
