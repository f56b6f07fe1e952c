"""The `generate` function."""

import torch

from interp_audit.api.controller_context import ControllerContext, ControllerLike
from interp_audit.data.schemas.matching import parse_text
from interp_audit.errors import InputError
from interp_audit.hooks.model_loader import ModelInput, ModelLoader
from interp_audit.inference.decoding import Sampler
from interp_audit.inference.generation import generate_continuation
from interp_audit.models.devices import DeviceMap
from interp_audit.reports.generation import Generation
from interp_audit.validation import validate_integer, validate_range

_MAX_TEMPERATURE = 100


def generate(
    model: ModelInput,
    prompt: str,
    *,
    controller: ControllerLike | None = None,
    allow_mismatch: bool = False,
    chat: bool = False,
    system: str | None = None,
    max_new_tokens: int = 128,
    temperature: float = 0,
    top_p: float = 1,
    seed: int = 0,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: DeviceMap | None = None,
) -> Generation:
    """Continue a prompt, by greedy decoding or by sampling.

    Args:
        model: A short name, a hub id, a checkpoint directory, or a loaded model.
        prompt: The text to continue.
        controller: A controller to attach in every forward pass: a file, a `Controller`, or the
            result of `fit` or `compose`.
        allow_mismatch: Accept a `controller` that was fitted on other weights.
        chat: Render `prompt` as a user message with the model's chat template.
        system: A system message to precede `prompt`. It implies `chat`.
        max_new_tokens: The maximum number of tokens to generate.
        temperature: The sampling temperature; 0 decodes greedily.
        top_p: Sample only from the most likely tokens whose probabilities add up to `top_p`. A
            value below 1 requires a `temperature` above 0.
        seed: The seed for sampling.
        device: "cpu", "cuda" or "cuda:N". By default the first GPU, or else the CPU.
        dtype: "float32" (the default), "bfloat16", "float16" or "float64", or a `torch.dtype`.
        device_map: Distributes the model over GPUs: "auto", "balanced", "sequential", or a
            mapping from module names to devices.

    Returns:
        The continuation as `text`, its number of `tokens`, and why it `stopped`.
    """
    validate_integer("max_new_tokens", max_new_tokens, 1)
    sampler = Sampler(
        temperature=validate_range("temperature", temperature, 0, _MAX_TEMPERATURE),
        top_p=validate_range("top_p", top_p, 0, 1, exclude_low=True),
        generator=torch.Generator().manual_seed(validate_integer("seed", seed, 0) % 2**64),
    )
    if top_p < 1 and not temperature:
        raise InputError("`top_p` applies to sampling, which requires a `temperature` above 0.")
    messages = []
    if system is not None:
        messages.append({"role": "system", "content": _validate_text("system", system)})
    messages.append({"role": "user", "content": _validate_text("prompt", prompt)})
    uses_chat_template = chat or system is not None
    controller_context = ControllerContext.from_argument(controller, allow_mismatch)
    loaded_model = ModelLoader(device, dtype, device_map).load(model)
    with controller_context.attach(loaded_model) as controller_notes:
        continuation = generate_continuation(
            loaded_model, messages if uses_chat_template else prompt, max_new_tokens, sampler
        )
    return Generation(
        text=continuation.text,
        prompt=prompt,
        tokens=continuation.token_count,
        stopped=continuation.stop_reason,
        model=continuation.model_info,
        notes=controller_notes + continuation.notes,
    )


def _validate_text(name: str, value: str) -> str:
    """Return `parse_text(value)`, or raise an `InputError` that names the parameter `name`."""
    try:
        return parse_text(value)
    except ValueError as error:
        raise InputError(f"`{name}` {error}.") from error
