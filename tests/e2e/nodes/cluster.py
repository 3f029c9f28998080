"""Ray nodes that each have their own address, host name, processes, /tmp and /dev/shm, on a bridge to nowhere.

This process must already be in such namespaces: see `ISOLATED`. It is on the head node, which holds the bridge.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import ray

from omni_rollout.base.local_ray import guarded_environment
from tests.e2e.support import wait_until

OWN_FOLDERS = "mount -t tmpfs tmpfs /tmp && mount -t tmpfs tmpfs /dev/shm && ip link set lo up"
NAMESPACES = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATED = [*NAMESPACES, "bash", "-c", f'{OWN_FOLDERS} && "$@"', "isolated"]
HEAD = "10.77.0.1"


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


class Nodes:
    def __init__(self):
        self._running, self._links = {}, 0

    @classmethod
    @contextlib.contextmanager
    def started(cls, shared_folder, *head_options):
        """The processes all end with this one, the first of its namespace."""
        assert not subprocess.check_output(["ip", "route"]), "this must run in a network namespace of its own"
        ip("link add eth0 type bridge", f"address add {HEAD}/24 dev eth0", "link set eth0 up")
        tempfile.tempdir = str(shared_folder)
        with guarded_environment():
            os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1", GLOO_SOCKET_IFNAME="eth0")
            ray._private.ray_constants.ENABLE_RAY_CLUSTER = True
            subprocess.run([*_ray_start(HEAD), "--head", "--include-dashboard=false", *head_options], check=True)
            ray.init(f"{HEAD}:6379", _node_ip_address=HEAD, log_to_driver=False)
            yield cls()

    def add(self, number, *options):
        self._links += 1
        address, link = f"10.77.0.{number}", f"link{self._links}"
        connect = f"read && ip address add {address}/24 dev eth0 && ip link set eth0 up && hostname node{number}"
        start = [*_ray_start(address), f"--address={HEAD}:6379", "--block", *options]
        command = [*ISOLATED, "bash", "-c", f'echo; {connect} && "$@" >&2', "node", *start]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process.stdout.readline()
        ip(f"link add {link} type veth peer name eth0 netns {process.pid}", f"link set {link} master eth0 up")
        process.stdin.write(b"\n")
        process.stdin.flush()
        self._running[number] = process, link
        wait_until(lambda: any(x["Alive"] and x["NodeManagerAddress"] == address for x in ray.nodes()), 120)

    def lose(self, number):
        """As when its power fails: nobody is told."""
        process, link = self._running.pop(number)
        ip(f"link delete {link}")
        process.kill()


def _ray_start(address):
    options = [f"--node-ip-address={address}", "--disable-usage-stats", f"--object-store-memory={2**29}"]
    return [str(Path(sys.executable)), "-m", "ray.scripts.scripts", "start", *options, "--temp-dir=/tmp/ray"]
