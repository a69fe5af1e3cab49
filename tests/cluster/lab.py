"""docs/lab-cluster.yaml, unchanged, on simulated machines: a laptop, a head and two workers of one core."""

import sys
from contextlib import contextmanager
from pathlib import Path

from tests.cluster.machines import CHECKOUT, create_network, wait_until

WORKER_ADDRESSES = {"left": "192.0.2.11", "right": "192.0.2.12"}
ADDRESSES = {"laptop": "192.0.2.1", "head": "192.0.2.10"} | WORKER_ADDRESSES

SSHD_CONFIG = f"""
HostKey /tmp/host-key
AuthorizedKeysFile /tmp/authorized
StrictModes no
SetEnv TEST_PYTHON={sys.executable}
"""
# One core per node, so that trials use one thread on any machine and their results are bitwise equal.
SINGLE_CPU_EXPORT = """export RAY_OVERRIDE_RESOURCES='{"CPU": 1}'\n"""


class Lab:
    def __init__(self, machines):
        self.laptop, self.head, *self.workers = machines

    def run_ray(self, subcommand, arguments, **options):
        """Run a command of Ray's cluster launcher on the laptop, and return its output."""
        command = f"cd {CHECKOUT}; ray {subcommand} docs/lab-cluster.yaml {arguments}"
        return self.laptop.run(command, **options)

    def start_cluster(self):
        self.run_ray("up", "--yes --disable-usage-stats")
        total_cores = f"/{len(self.workers)}.0 CPU"
        wait_until(lambda: total_cores in self.run_ray("exec", "'ray status'", check=False))


@contextmanager
def create_lab(directory, shared_directory=None):
    """Yield a lab whose workers have joined. Leaving the context ends every process of its machines."""
    with create_network(directory, ADDRESSES, shared_directory) as machines:
        lab = Lab(machines)
        lab.laptop.run("mkdir .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/ensemble-search")
        for node in lab.head, *lab.workers:
            (lab.laptop.home / ".ssh/ensemble-search.pub").copy(node.disk / "authorized")
            (node.disk / "sshd.conf").write_text(SSHD_CONFIG)
            bashrc = f"PATH={Path(__file__).parent}:/usr/bin:/bin\n"  # Contains the uv stub.
            bashrc += "export RAY_worker_niceness=0\n"  # The machines share their cores with other processes.
            (node.home / ".bashrc").write_text(bashrc + ("" if node is lab.head else SINGLE_CPU_EXPORT))
            node.run("ssh-keygen -q -t ed25519 -N '' -f /tmp/host-key")
            node.run("mkdir /run/sshd; /usr/sbin/sshd -f /tmp/sshd.conf")
        lab.start_cluster()
        yield lab
