"""The `repl` function."""

import builtins
import inspect
import sys
from contextlib import ExitStack

import torch

import interp_audit
from interp_audit.api.controller_context import ControllerContext, ControllerLike
from interp_audit.formatting import escape_nonprintable
from interp_audit.hooks.model_loader import ModelInput, ModelLoader
from interp_audit.models.devices import DeviceMap

_BANNER = """\
{model}

  model.hook_points("blocks.0.*")     # names, shapes and what is attached
  logits, cache = model.run_with_cache("The cat sat")
  model.add_hook("blocks.0.hook_mlp_out", lambda x, hook: x * 0)
  model.attachments()                 # model.reset_hooks() removes them
  model.logit_lens("The cat sat on the")
  with model.trace("The cat sat"):    # nnsight, on the same model
      h = model.blocks[0].output.save()
  patch(model, n=20)                  # fit, compose, merge and torch are imported too
  ia.eval(model, "sample", n=20)      # eval and inspect need the ia. prefix
"""


def repl(
    model: ModelInput,
    *,
    controller: ControllerLike | None = None,
    allow_mismatch: bool = False,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: DeviceMap | None = None,
) -> None:
    """Start IPython with a loaded `model` and the package's public names.

    Builtins and standard modules are not shadowed, so use `ia.eval` and `ia.inspect`.

    Args:
        model: A short name, a hub id, a checkpoint directory, or a loaded model.
        controller: A controller that stays attached until you call `detach()`: a file, a
            `Controller`, or the result of `fit` or `compose`.
        allow_mismatch: Accept a `controller` that was fitted on other weights.
        device: "cpu", "cuda" or "cuda:N". By default the first GPU, or else the CPU.
        dtype: "float32" (the default), "bfloat16", "float16" or "float64", or a `torch.dtype`.
        device_map: Distributes the model over GPUs: "auto", "balanced", "sequential", or a
            mapping from module names to devices.
    """
    from IPython import start_ipython

    controller_context = ControllerContext.from_argument(controller, allow_mismatch)
    loaded_model = ModelLoader(device, dtype, device_map).load(model)
    reserved_names = vars(builtins).keys() | sys.stdlib_module_names
    public_names = [name for name in interp_audit.__all__ if name not in reserved_names]
    namespace = {name: getattr(interp_audit, name) for name in public_names}
    namespace |= {"ia": interp_audit, "inspect": inspect, "torch": torch, "model": loaded_model}
    with ExitStack() as stack:
        notes = stack.enter_context(controller_context.attach(loaded_model))
        print(_BANNER.format(model=loaded_model))
        if controller_context.controller:
            namespace |= {"controller": controller_context.controller, "detach": stack.close}
            sentences = [*notes, "`controller` is attached; detach() removes it."]
            print(" ".join(map(escape_nonprintable, sentences)), end="\n\n")
        start_ipython(argv=["--no-banner", "--no-confirm-exit"], user_ns=namespace)
