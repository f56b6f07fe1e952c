import os
import socket
import threading
from contextlib import suppress
from ipaddress import ip_address

import psutil
import pytest

import interp_audit as ia
from interp_audit.merging.audit import ray_executor
from interp_audit.merging.audit.ray_compat import disable_api_server, restrict_to_loopback
from tests.helpers.audit_runs import AUDIT_OPTIONS, assert_same_records, wait_for_first_merge


@pytest.fixture(autouse=True)
def ray(monkeypatch):
    """Ray as after an import by the user. Calls that would contact other hosts fail the test."""
    import ray

    def reject_route_lookup(*_, **__):
        pytest.fail("Ray looked up an external IP address")

    def reject_api_server(*_, **__):
        pytest.fail("Ray tried to start its API server")

    services = ray._private.services
    monkeypatch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", reject_route_lookup)
    monkeypatch.setattr(services, "start_api_server", reject_api_server)
    return ray


def find_child_processes(command_substring):
    """Return the descendants of this process whose command line contains `command_substring`."""
    matches = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if command_substring in " ".join(process.cmdline()):
                matches.append(process)
    return matches


def test_restrict_to_loopback_selects_the_loopback_address_in_this_process(ray):
    with restrict_to_loopback():
        assert ip_address(ray.util.get_node_ip_address()).is_loopback
    assert ray._private.ray_constants.ENABLE_RAY_CLUSTER  # a later remote connection needs it


def test_restrict_to_loopback_sets_the_variable_that_child_processes_read(ray, monkeypatch):
    constants = ray._private.ray_constants
    monkeypatch.delenv(constants.ENABLE_RAY_CLUSTERS_ENV_VAR, raising=False)
    with restrict_to_loopback():
        assert not constants.env_bool(constants.ENABLE_RAY_CLUSTERS_ENV_VAR, True)
    assert constants.ENABLE_RAY_CLUSTERS_ENV_VAR not in os.environ


def test_disable_api_server_replaces_the_node_method_only_in_its_context(ray):
    node_class = ray._private.node.Node
    original_method = node_class.start_api_server
    with disable_api_server():
        assert node_class.start_api_server is not original_method
    assert node_class.start_api_server is original_method


def test_local_cluster_listens_only_on_loopback_and_has_no_api_server(ray):
    with ray_executor.connect_to_ray("local", num_cpus=1, num_gpus=0):
        assert ray.get(ray.remote(lambda: 1).remote()) == 1
        assert not find_child_processes("dashboard/dashboard.py")
        addresses = []
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                addresses += [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"]
    assert len(addresses) >= 4 and all(ip_address(address).is_loopback for address in addresses)
    assert ray._private.ray_constants.ENABLE_RAY_CLUSTER


def test_ray_client_address_is_rejected(checkpoints):
    with socket.create_server(("127.0.0.1", 0)) as server:
        host, port = server.getsockname()
        with pytest.raises(ia.InputError, match="cannot stream"):
            ia.audit(checkpoints, ray=f"ray://{host}:{port}")


def test_records_on_ray_match_local_records_after_a_worker_is_killed(
    ray, checkpoints, reference_result
):
    worker_title = f"ray::{ray_executor._run_task_on_worker.__name__}"
    killed_workers = []

    def kill_one_worker():
        wait_for_first_merge()
        while not killed_workers:
            if busy_workers := find_child_processes(worker_title):
                busy_workers[0].kill()
                killed_workers.append(busy_workers[0])

    with ray_executor.connect_to_ray("local", num_cpus=2, num_gpus=0):
        threading.Thread(target=kill_one_worker, daemon=True).start()
        result = ia.audit(checkpoints, **AUDIT_OPTIONS, out="run", ray="local")
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert not find_child_processes("dashboard/dashboard.py")
    assert killed_workers
    assert_same_records(result, reference_result)
