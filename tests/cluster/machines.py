"""Simulated machines: namespaces with separate processes, /tmp and home, on a network with no route out."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from huggingface_hub.constants import HF_HUB_CACHE

from tasks.backbones.pretrained import download_weights, get_timm_name

CHECKOUT = Path(__file__).parents[2]
NAMESPACES = "--net", "--pid", "--mount", "--uts"
HOME = "/tmp/home"
PATH = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"


class Machine:
    def __init__(self, disk, boot_process):
        self.disk = disk
        self.home = disk / "home"
        self.init_process = psutil.Process(boot_process.pid).children()[0]

    def run(self, script, *, check=True, timeout_seconds=600):
        """Run `script` and return its output, through a file, since a daemon would hold a pipe open."""
        nsenter = "nsenter", f"--target={self.init_process.pid}", *NAMESPACES
        with (self.disk / "commands.log").open("a+") as log:
            log_offset = log.tell()
            result = subprocess.run(
                [*nsenter, "bash", "-ec", f"cd; {script}"],
                env={"HOME": HOME, "PATH": PATH, "LANG": "C.UTF-8"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                timeout=timeout_seconds,
            )
            log.seek(log_offset)
            output = log.read()
        assert not (check and result.returncode), f"{script}\n{output}"
        return output

    def list_command_lines(self):
        """Return each process's command line. That of a Ray worker names its current method."""
        lines = []
        for process in self.init_process.children(recursive=True):
            with suppress(psutil.Error):
                lines.append(" ".join(process.cmdline()).strip())
        return lines

    def is_training(self):
        return "ray::Worker.train" in self.list_command_lines()

    def is_running_ray(self):
        return any("ray::" in line or "/ray/" in line for line in self.list_command_lines())

    def cache_weights(self, backbone):
        self.cache_model(f"models--timm--{get_timm_name(backbone)}")

    def cache_model(self, model):
        shutil.copytree(Path(HF_HUB_CACHE, model), self.home / ".cache/huggingface/hub" / model)


@contextmanager
def create_network(directory, addresses, shared_directory=None):
    """Yield a machine for each of `addresses`. The first hosts the bridge; all mount `shared_directory`."""
    assert os.geteuid() == 0, "Creating the namespaces requires root."
    download_weights("resnet18")
    hosts = "".join(
        f"{address} {name}\n" for name, address in {"localhost": "127.0.0.1", **addresses}.items()
    )
    users = "".join(f"{user}:*:0:0::{HOME}:/bin/bash\n" for user in ("root", "you"))
    preserved_directories = [
        CHECKOUT,
        sys.prefix,
        sys.base_prefix,
        *([shared_directory] if shared_directory else []),
    ]
    machines = []
    with ExitStack() as stack:
        for name, address in addresses.items():
            disk = directory / name
            (disk / "home").mkdir(parents=True)
            (disk / "hosts").write_text(hosts)
            (disk / "passwd").write_text(users + Path("/etc/passwd").read_text())
            unshare = "unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc"
            command = [
                *unshare,
                "bash",
                Path(__file__).with_name("boot.sh"),
                name,
                disk,
                HF_HUB_CACHE,
                *preserved_directories,
            ]
            boot_process = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            assert boot_process.stdout.readline() == b"up\n"
            machines.append(machine := Machine(disk, boot_process))
            switch = machines[0]
            if machine is switch:
                switch.run("ip link add name switch type bridge; ip link set switch up")
            veth_command = (
                f"ip link add name to-{name} type veth peer name eth0 netns {machine.init_process.pid}"
            )
            subprocess.run(
                ["nsenter", f"--target={switch.init_process.pid}", "--net", *veth_command.split()], check=True
            )
            switch.run(f"ip link set to-{name} master switch up")
            machine.run(f"ip address add {address}/24 dev eth0; ip link set eth0 up")
        yield machines


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"Timed out after {timeout_seconds} s."
        time.sleep(0.2)
