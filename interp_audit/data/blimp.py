"""BLiMP's paradigms, which are its hub configs and the values of its `UID` column."""

from pathlib import Path

# Bundled, because `datasets` cannot list its cached configs offline.
PARADIGMS = Path(__file__).with_name("blimp_paradigms.txt").read_text().split()
