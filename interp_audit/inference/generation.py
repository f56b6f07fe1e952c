"""Generate text from one prompt, as plain text or through the chat template."""

from dataclasses import dataclass
from typing import Literal

from interp_audit.hooks.model import HookedTransformer
from interp_audit.inference.decoding import Sampler, generate_tokens
from interp_audit.inference.notes import build_model_notes
from interp_audit.models.tokenizer import count_common_prefix
from interp_audit.progress import show_progress
from interp_audit.records import ModelInfo

StopReason = Literal["end", "max_new_tokens", "context"]
Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Continuation:
    text: str  # without the prompt and the end token
    token_count: int  # with the end token
    stop_reason: StopReason
    model_info: ModelInfo
    notes: list[str]


def generate_continuation(
    model: HookedTransformer, prompt: str | Messages, max_new_tokens: int, sampler: Sampler
) -> Continuation:
    """Continue `prompt`, which is plain text, or messages to render with the chat template."""
    text = prompt if isinstance(prompt, str) else model.tokens.render_chat(prompt, True)
    [tokenized] = model.tokens.encode([text])
    end_ids = model.end_ids
    with show_progress("Generating", max_new_tokens) as progress_callback:
        [new_ids] = generate_tokens(
            model.engine,
            [tokenized.ids],
            max_new_tokens,
            is_finished=lambda ids: ids[-1] in end_ids,
            sampler=sampler,
            progress_callback=progress_callback,
        )
    model_info = model.info
    notes = build_model_notes(model.name, model_info, model.tokens.compute_unk_rate([tokenized]))
    if isinstance(prompt, str) and model.tokenizer.chat_template:
        notes.append(f"{model.name} has a chat template. Set the chat option to apply it.")

    stop_reason: StopReason
    if new_ids[-1] in end_ids:
        stop_reason = "end"
    elif len(new_ids) == max_new_tokens:
        stop_reason = "max_new_tokens"
    else:
        stop_reason = "context"
        notes.append(
            f"Generation stopped at the context length, {model.tokens.context_length:,} tokens."
        )

    # Decoded without the prompt, a continuation can lose its leading space.
    prompt_ids = tokenized.ids[1:]
    text_ids = new_ids[:-1] if stop_reason == "end" else new_ids
    full_text = model.to_string([*prompt_ids, *text_ids])
    prompt_length = count_common_prefix(full_text, model.to_string(prompt_ids))
    return Continuation(full_text[prompt_length:], len(new_ids), stop_reason, model_info, notes)
