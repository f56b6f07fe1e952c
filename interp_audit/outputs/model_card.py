"""Distinguish a generated model card from a README.md that the user wrote or edited."""

import re
from pathlib import Path

import xxhash

from interp_audit.outputs.names import CARD_FILE, MERGE_FILE

_CHECKSUM_LINE = "\n<!-- interp-audit checksum: {} -->\n"
_CHECKSUM_PATTERN = re.compile(_CHECKSUM_LINE.format(r"\w+") + r"\Z")
_LEGACY_FOOTER = "holds the full record. The licences of the models above apply.\n"
MTIME_TOLERANCE = 2  # seconds


def append_checksum(card: str) -> str:
    """Append a comment with the hash of `card`, from which later edits can be detected."""
    return card + _CHECKSUM_LINE.format(xxhash.xxh3_64_hexdigest(card.encode()))


def has_generated_card(directory: Path) -> bool:
    """Return whether the README.md in `directory` was generated and has not been edited."""
    card_file = directory / CARD_FILE
    record_file = directory / MERGE_FILE
    if not card_file.is_file():
        return False
    card = card_file.read_text("utf-8", errors="replace")
    if checksum := _CHECKSUM_PATTERN.search(card):
        return append_checksum(card[: checksum.start()]) == card
    # Release 0.4.0 wrote no checksum, so only the modification time shows an edit.
    return (
        card.endswith(_LEGACY_FOOTER)
        and record_file.is_file()
        and card_file.stat().st_mtime <= record_file.stat().st_mtime + MTIME_TOLERANCE
    )


def has_user_card(directory: Path) -> bool:
    """Return whether `directory` has a README.md that the user wrote or edited."""
    return (directory / CARD_FILE).exists() and not has_generated_card(directory)
