"""The cases whose time is mostly start-up: `--help` and `report`."""

from functools import partial
from pathlib import Path

import interp_audit as ia
from benchmarks.case import Case, Peer
from benchmarks.inputs import Inputs
from benchmarks.values import discard_result

TORCH_IMPORT_PEER = "`import torch`"


def create_torch_import_peer(target_speedup: float) -> Peer:
    return Peer(TORCH_IMPORT_PEER, ["-c", "import torch"], target_speedup)


def create_help_case(inputs: Inputs) -> Case:
    return Case(
        description="",
        command="--help",
        extract_values=None,
        peers=[create_torch_import_peer(target_speedup=3)],
    )


def create_report_case(inputs: Inputs, n: int) -> Case:
    """Time `report` on the saved result of patching `n` pairs."""

    def save_patch_result(directory: Path) -> None:
        ia.patch("pythia-14m", data=inputs.get_data_source("wikitext"), n=n, out=directory)

    return Case(
        description=f"a patch run of {n} pairs",
        command="report",
        extract_values=discard_result,
        arguments=[inputs.create_cached(f"patched-{n}", save_patch_result)],
        options=inputs.get_output_options("report"),
        peers=[create_torch_import_peer(target_speedup=1 / 1.5)],
    )


CASES = {
    "help": create_help_case,
    "report-small": partial(create_report_case, n=60),
    "report-large": partial(create_report_case, n=600),
}
