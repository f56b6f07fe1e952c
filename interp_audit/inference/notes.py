"""Notes on what limits the validity of one model's metrics."""

from interp_audit.records import ModelInfo


def build_model_notes(name: str, info: ModelInfo, unk_rate: float) -> list[str]:
    """Return notes on the attached hooks, half precision and unknown tokens of the model `name`."""
    notes = []
    if info.attached:
        attachment_names = [entry.partition(": ")[2] for entry in info.attached]
        notes.append(f"Attached to {name} throughout: {', '.join(attachment_names)}.")
    if info.rounding:
        notes.append(
            f"The rounding noise of {name} is measured on its {info.dtype} weights. If its "
            "checkpoint has a higher precision, rounding the weights adds more noise. Confirm "
            "small effects in float32."
        )
    elif info.rounding_kl is not None:
        notes.append(
            f"Rounding in {info.dtype} can be as large as the effects: a forward pass of {name} "
            f"differs from float32 by a KL of {info.rounding_kl:.2g} nats. Confirm in float32."
        )
    if unk_rate:
        notes.append(f"{unk_rate:.2%} of the tokens are unknown to {name}.")
    return notes
