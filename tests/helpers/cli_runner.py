"""Run the command in a subprocess, or in this process where start-up does not matter."""

import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from unittest import mock

from interp_audit.cli import main


def run_command(*arguments, stdin=None):
    command = [sys.executable, "-m", "interp_audit", *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)


def run_command_in_process(*arguments):
    argv, stdout, stderr, status = ["interp-audit", *map(str, arguments)], StringIO(), StringIO(), 0
    with mock.patch.object(sys, "argv", argv), redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            main.run()
        except SystemExit as exit_request:
            status = exit_request.code
    return subprocess.CompletedProcess(argv, status, stdout.getvalue(), stderr.getvalue())
