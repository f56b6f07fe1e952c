"""Change the batch and tile sizes for one test."""

from dataclasses import replace

from interp_audit.models.device_profile import DEVICE_PROFILES


def override_cpu_profile(monkeypatch, **sizes):
    monkeypatch.setitem(DEVICE_PROFILES, "cpu", replace(DEVICE_PROFILES["cpu"], **sizes))
