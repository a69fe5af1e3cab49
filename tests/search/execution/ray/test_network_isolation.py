"""A default run contacts no other host. As a script, this file monitors traffic in the namespaces."""

import ipaddress
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

UNSHARE = "unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"
GATEWAY = "192.0.2.1"

# A network with a default route and a name server, whose packets all terminate at the interface `sink`.
ISOLATED_NETWORK_SCRIPT = f"""
ip link set lo up
ip link add name uplink type veth peer name sink
ip link set sink up
ip link set uplink arp off up
ip address add 192.0.2.2/24 dev uplink
ip route add default via {GATEWAY}
echo "127.0.0.1 localhost $(hostname)" > hosts
printf 'nameserver {GATEWAY}\\noptions timeout:1 attempts:1\\n' > resolv.conf
mount --bind hosts /etc/hosts
mount --bind resolv.conf /etc/resolv.conf
exec "$@"
"""
POSITIVE_CONTROL_SCRIPT = """
import contextlib, socket
with socket.create_server(("", 0)), contextlib.suppress(OSError):
    socket.getaddrinfo("control.invalid", 443)
"""
IPV4_ETHERTYPE = 0x0800


def record_traffic(command):
    """Run `command`, and return its exit status and the addresses that it listened on or sent to."""
    listening = set()
    contacted = set()
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as capture_socket:
        capture_socket.bind(("sink", IPV4_ETHERTYPE))
        with subprocess.Popen(command, stdout=sys.stderr) as process:
            while process.poll() is None:
                listening |= {
                    connection.laddr.ip for connection in psutil.net_connections() if not connection.raddr
                }
                time.sleep(0.1)
        with suppress(BlockingIOError):
            while packet := capture_socket.recv(20, socket.MSG_DONTWAIT):
                contacted.add(socket.inet_ntoa(packet[16:20]))
    return {"status": process.returncode, "listening": sorted(listening), "contacted": sorted(contacted)}


@pytest.fixture
def run_monitored(tmp_path, single_core):
    # A proxy on loopback would hide where a request goes, and offline mode would hide the request.
    excluded_suffixes = ("_PROXY", "_OFFLINE", "HF_ENDPOINT", "RAY_ADDRESS")
    environment = {
        name: value for name, value in os.environ.items() if not name.upper().endswith(excluded_suffixes)
    }
    environment["PATH"] += ":/usr/sbin:/sbin"

    def run_isolated(*command):
        full_command = [*UNSHARE, "sh", "-ec", ISOLATED_NETWORK_SCRIPT, "sh", *command]
        return subprocess.run(full_command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    def run_command(*arguments):
        result = run_isolated(sys.executable, __file__, sys.executable, *arguments)
        assert result.returncode == 0, result.stderr
        traffic = json.loads(result.stdout)
        assert traffic["status"] == 0, result.stderr
        return traffic

    if not shutil.which("unshare") or run_isolated("true").returncode:
        pytest.skip("needs Linux namespaces and iproute2")
    return run_command


def test_the_monitor_detects_an_open_port_and_a_dns_query(run_monitored):
    traffic = run_monitored("-c", POSITIVE_CONTROL_SCRIPT)
    assert traffic["listening"] == ["0.0.0.0"]
    assert traffic["contacted"] == [GATEWAY]


def test_a_run_with_cached_weights_listens_on_loopback_and_contacts_nothing(run_monitored, stripes, tiny):
    from tasks.backbones.pretrained import download_weights

    download_weights("resnet18")
    traffic = run_monitored("-m", "search.run", stripes, "--out", "run", "--config", tiny)
    assert traffic["contacted"] == []
    assert traffic["listening"]
    assert [
        address for address in traffic["listening"] if not ipaddress.ip_address(address).is_loopback
    ] == []


if __name__ == "__main__":
    print(json.dumps(record_traffic(sys.argv[1:])))
