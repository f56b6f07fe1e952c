"""Write data files and local hub repositories, and read them back as built-in values."""

import csv
import io
from pathlib import Path

import pandas as pd

from interp_audit.data.sources import read_pairs, read_rows

PAIR_HEADER = ("original", "modified")


def write_file(name, content):
    """Write text or bytes to the file `name`, without newline translation, and return `name`."""
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def format_csv(rows, header=PAIR_HEADER, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows([header, *rows])
    return buffer.getvalue()


def write_hub_dataset(repository, configs):
    """Write `configs[config][split]` rows to a directory that `datasets` loads as `repository`."""
    card = "---\nconfigs:\n"
    for config, rows_by_split in configs.items():
        Path(repository, config).mkdir(parents=True)
        card += f"- config_name: {config}\n  data_files:\n"
        for split, rows in rows_by_split.items():
            pd.DataFrame(rows).to_parquet(Path(repository, config, f"{split}-0.parquet"))
            card += f"  - split: {split}\n    path: {config}/{split}-*\n"
    Path(repository, "README.md").write_text(card + "---\n")


def read_texts(source):
    return [row.text for row in read_rows(source)[0]]


def read_pair_tuples(source):
    return [(pair.original, pair.modified) for pair in read_pairs(source)]
