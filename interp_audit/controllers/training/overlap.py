"""Report evaluation rows that a controller was trained or validated on."""

from collections.abc import Sequence

from interp_audit.controllers.controller import Controller
from interp_audit.formatting import format_count
from interp_audit.inference.sequences import TokenSequence


def describe_data_overlap(
    controller: Controller, sequences: Sequence[TokenSequence], source: str
) -> list[str]:
    """Return notes that count the rows of `sequences` in its training and validation sets."""
    hashes_by_verb = {
        "trained": set(controller.provenance.trained_on),
        "validated": set(controller.provenance.validated_on),
    }
    notes = []
    for verb, text_hashes in hashes_by_verb.items():
        rows = {sequence.row_index for sequence in sequences if sequence.text_hash in text_hashes}
        if rows:
            row_count = format_count(len(rows), "row")
            notes.append(f"{controller.name} was {verb} on {row_count} of {source}.")
    return notes
