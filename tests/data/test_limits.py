"""Input past a limit is rejected, in a subprocess with a memory limit and a timeout."""

import gzip
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from interp_audit.controllers.serialization import read_controller_file
from interp_audit.data.sources import read_rows
from interp_audit.files import read_bounded_bytes
from interp_audit.merging.audit.config import read_groups
from interp_audit.merging.audit.ledger import Ledger
from interp_audit.reports.load import load_result
from tests.helpers.controller_factory import write_controller_file
from tests.helpers.data_files import write_file

# The limits are set after the imports, whose cost differs between builds of PyTorch.
READER_PROGRAM = """
import pkgutil, resource, signal, sys
from pathlib import Path
import psutil
from interp_audit.errors import InputError

read = pkgutil.resolve_name(sys.argv[1])
max_bytes = psutil.Process().memory_info().data + 2**29
resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
signal.alarm(20)
for name in sys.argv[2:]:
    try:
        read(Path(name))
    except InputError as error:
        print(error)
"""


def assert_rejected(reader, messages):
    """Assert that the function `reader` rejects each path in `messages` with its message."""
    reader_name = f"{reader.__module__}:{reader.__qualname__}"
    command = [sys.executable, "-c", READER_PROGRAM, reader_name, *messages]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr
    for (name, expected), actual in zip(messages.items(), process.stdout.splitlines(), strict=True):
        assert name in actual and expected in actual


def write_sparse_file(name):
    """Create a 64 GiB file of zeros that occupies no disk space, and return `name`."""
    Path(name).touch()
    os.truncate(name, 2**36)
    return name


def write_gzip(name, content, repeat_count):
    Path(name).write_bytes(gzip.compress(content) * repeat_count)
    return name


def test_data_file_past_limit_is_rejected():
    long_text = "word " * 2**21
    pd.DataFrame({"text": ["a", long_text]}).to_parquet("long.parquet")
    messages = {
        write_sparse_file("huge.txt"): "is not a text file",
        write_gzip("line.txt.gz", b"a" * 2**20, 1024): "line 1 exceeds the limit",
        write_gzip("blank.jsonl.gz", b"\n" * 2**20, 1024): "maximum compression ratio",
        write_gzip("spaces.json.gz", b" " * 2**20, 1024): "maximum compression ratio",
        write_file("long.txt", "a\n" + long_text): "row 2: column 'text' has 10,",
        write_file("long.jsonl", f'"a"\n"{long_text}"'): "line 2: column 'text' has 10,",
        write_file("long.csv", "text\n" + "w" * 2**18): "line 2: field larger",
        write_file("deep.jsonl", "[" * 10**7): "line 1 is nested too deeply",
        "long.parquet": "row 2: column 'text' has 10,",
    }
    assert_rejected(read_rows, messages)


def test_groups_file_past_limit_is_rejected():
    messages = {
        write_sparse_file("huge.toml"): "over 1 MiB",
        write_file("deep.toml", "a = " + "[" * 10**6): "nested too deeply",
        write_file("dotted.toml", "a." * 10**5 + "a = 1"): "nested too deeply",
    }
    assert_rejected(read_groups, messages)


def test_controller_file_past_limit_is_rejected():
    with (
        zipfile.ZipFile("packed.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("data", "w") as entry,
    ):
        entry.writelines([bytes(2**20)] * 257)
    messages = {
        "packed.pt": "over 256 MiB",
        write_sparse_file("huge.pt"): "not a controller",
        write_controller_file("deep.pt", {(0, 0): 0.01}, n_layers=257): "256",
        write_controller_file("wide.pt", {(0, 0): 0.01}, hidden_size=32769): "32768",
    }
    assert_rejected(read_controller_file, messages)


def test_result_file_past_limit_is_rejected():
    messages = {
        write_sparse_file("huge.json"): "over 4 GiB",
        write_file("deep.json", "[" * 10**7): "nested too deeply",
    }
    assert_rejected(load_result, messages)


def test_ledger_past_limit_is_rejected():
    for directory in ("huge", "deep"):
        Path(directory).mkdir()
    write_sparse_file("huge/ledger.jsonl")
    write_file("deep/ledger.jsonl", "[" * 10**7 + "\n")
    messages = {"huge": "line 1 is over 64 MiB", "deep": "line 1 is damaged"}
    assert_rejected(Ledger.read, messages)


@pytest.mark.parametrize(("max_bytes", "expected"), [(5, b"12345"), (4, None)])
def test_byte_limit_applies_to_pipe(max_bytes, expected):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, b"12345")
    os.close(write_descriptor)
    assert read_bounded_bytes(Path(f"/dev/fd/{read_descriptor}"), max_bytes) == expected
    os.close(read_descriptor)
