"""The `report` function."""

import os
from collections.abc import Iterable

from interp_audit.files import StrPath
from interp_audit.reports.base import Report
from interp_audit.reports.rebuild import (
    find_in_place_page,
    load_report,
    resolve_result_paths,
    rewrite_report_in_place,
    write_report,
)


def report(
    folders: StrPath | Iterable[StrPath], *, out: StrPath | None = None, force: bool = False
) -> Report:
    """Rebuild the tables and the page of a stored result, or combine several audits.

    No model is loaded. An audit is read from its ledger, even while it is running.

    Args:
        folders: The directory or the JSON file of one result, or the directories of several audits.
        out: The directory to write the report to. If it is the result's directory, the report is
            rewritten in place, and for a merge or an alignment so is the generated model card. By
            default, nothing is written.
        force: Write to another `out` even if it is not empty.

    Returns:
        The result, of the same class as the one that the original job returned.
    """
    paths = resolve_result_paths([folders] if isinstance(folders, str | os.PathLike) else folders)
    if out is None:
        return load_report(paths)
    if len(paths) == 1 and (page := find_in_place_page(paths[0], out)):
        return rewrite_report_in_place(paths[0], page)
    return write_report(paths, out, force)
