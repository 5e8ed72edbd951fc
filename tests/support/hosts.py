"""Several hosts on one Linux machine, as network namespaces.

    with Network(2) as network:
        first, second = network.hosts
        server = first.start([sys.executable, "-m", "http.server"])
        second.cut_off()

Each host has its own interfaces, name and /etc/hosts. Files and process ids are the machine's, so
`os.kill` reaches a process on any host. The bridges are in a namespace too, and no route leads out.

The namespaces have no names. Each lasts as long as a process that holds it, which ends all that runs
there once its input closes. So nothing is left behind, even if the program that made them is killed.
"""

import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

_PACKAGES = {"unshare": "util-linux", "nsenter": "util-linux", "ip": "iproute2", "nft": "nftables"}
# Who is not root may still be root in a user namespace.
_IS_ROOT = os.geteuid() == 0


class Network:
    """That many hosts, named host0, host1 and so on. Leaving the block ends every process on them.

    Args:
        interfaces: With 2, each host has eth1 beside eth0, on a network of its own. Names lead to eth0.
        loopback_names: Each host finds its own name at 127.0.1.1, as on Debian and Ubuntu.
        private_folder: A path at which each host has a folder of its own. See `Host.private_folder`.
    """

    def __init__(self, count, *, interfaces=1, loopback_names=False, private_folder=None):
        self.hosts = []
        self.interfaces = [f"eth{index}" for index in range(interfaces)]
        self._count = count
        self._loopback_names = loopback_names
        self._private_folder = private_folder

    def __enter__(self):
        with ExitStack() as self._stack:
            self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="hosts-")))
            self._switch = _Namespace(["unshare", *([] if _IS_ROOT else ["--user", "--map-root-user"])])
            self._stack.callback(self._switch.close)
            for interface in self.interfaces:
                self._switch.ip(f"link add name {interface} up type bridge")
            for _ in range(self._count):
                self.add_host()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add_host(self):
        host = Host(len(self.hosts), self._switch, self._folder)
        self._stack.callback(host.close)
        self.hosts.append(host)
        self._write_hosts_files()
        host._set_up(self.interfaces, self._private_folder)
        return host

    def _write_hosts_files(self):
        for reader in self.hosts:
            lines = ["127.0.0.1 localhost"]
            for host in self.hosts:
                is_loopback = self._loopback_names and host is reader
                lines.append(f"{'127.0.1.1' if is_loopback else host.address()} {host.name}")
            # Lines are only ever added, so a process that reads meanwhile misses no name.
            with open(reader._hosts_file, "a") as file:
                file.write("".join(f"{line}\n" for line in lines)[file.tell() :])


class _Namespace:
    def __init__(self, unshare):
        holder = [sys.executable, "-I", "-S", __file__]
        self._started = []
        self._holder = subprocess.Popen(
            [*unshare, "--net", "--mount", "--uts", *holder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # Ctrl-C must not end it before it has cleaned up.
            start_new_session=True,
        )
        if (line := self._holder.stdout.readline()) != "ready\n":
            self.close()
            raise RuntimeError(line.strip())
        self._identity = _namespace_of(self._holder.pid)

    def command(self, command, cwd=None):
        """The command line that runs ``command`` here. It keeps its process id and gets signals directly."""
        # Entering a mount namespace changes the working folder.
        return [*self._enter(), "env", f"--chdir={cwd or os.getcwd()}", *map(str, command)]

    def start(self, command, *, cwd=None, **options):
        """Takes and returns what `subprocess.Popen` does."""
        self._started.append(subprocess.Popen(self.command(command, cwd), **options))
        return self._started[-1]

    def run(self, *command, input=None):
        """Returns the command's output, and raises if it fails."""
        done = subprocess.run(self.command(command), input=input, capture_output=True, text=True, timeout=120)
        if done.returncode:
            raise RuntimeError(f"`{' '.join(map(str, command))}` failed: {done.stderr.strip()}")
        return done.stdout

    def ip(self, *commands):
        self.run(_tool("ip"), "-batch", "-", input="\n".join(commands) + "\n")

    def nft(self, rules):
        self.run(_tool("nft"), "--file", "-", input=rules + "\n")

    def processes(self):
        """The ids of all that runs here, such as the workers that torchrun put in sessions of their own."""
        # Once it is closed, the kernel may give its number to a namespace that is not ours.
        return _processes_in(self._identity, but=self._holder.pid) if self._holder.poll() is None else []

    def kill(self):
        """Ends all that runs here at once. New commands can be started afterwards."""
        _kill_all(self.processes)

    def close(self):
        # A forked child of this process may keep the pipe open.
        self._holder.communicate("end\n")
        for process in self._started:
            # One that was started a moment ago may not have entered the namespace yet.
            process.kill()
            process.wait()

    def _enter(self):
        user = [] if _IS_ROOT else ["--user", "--preserve-credentials"]
        return ["nsenter", f"--target={self._holder.pid}", *user, "--net", "--mount", "--uts"]


class Host(_Namespace):
    """``private_folder`` is where the machine sees what this host has at the network's private path."""

    def __init__(self, index, switch, folder):
        self.index, self.name = index, f"host{index}"
        self.private_folder = folder / self.name
        self._hosts_file = folder / f"{self.name}.hosts"
        self._switch = switch
        super().__init__([*switch._enter(), "unshare"])

    def address(self, interface="eth0"):
        return f"10.77.{interface.removeprefix('eth')}.{self.index + 1}"

    def cut_off(self, interface="*"):
        """Drops its packets both ways without a word to either end. It still reaches itself."""
        # ARP still passes, or senders would be told "no route to host".
        drop = "".join(
            f'{end} "{self.name}{interface}" ether type != arp drop; ' for end in ("iifname", "oifname")
        )
        chain = f"chain cut {{ type filter hook forward priority 0; {drop}}}; "
        self._switch.nft(f"table bridge {self.name} {{ {chain}}}")

    def heal(self):
        self._switch.nft(f"add table bridge {self.name}; delete table bridge {self.name}")

    def _set_up(self, interfaces, private_folder):
        for interface in interfaces:
            port = self.name + interface
            self._switch.ip(
                f"link add name {port}x type veth peer name {port}",
                f"link set dev {port} master {interface} up",
                f"link set dev {port}x netns {self._holder.pid}",
            )
            self.ip(
                f"link set dev {port}x name {interface}",
                f"address add {self.address(interface)}/24 dev {interface}",
                f"link set dev {interface} up",
            )
        self.ip("link set dev lo up")
        self.run(sys.executable, "-I", "-S", "-c", f"import socket; socket.sethostname({self.name!r})")
        self.run("mount", "--bind", self._hosts_file, "/etc/hosts")
        # Otherwise /sys/class/net would list the machine's interfaces. A container may not allow it.
        with suppress(RuntimeError):
            self.run("mount", "--types", "sysfs", "--read-only", "sysfs", "/sys")
        if private_folder is not None:
            self.private_folder.mkdir()
            Path(private_folder).mkdir(parents=True, exist_ok=True)
            self.run("mount", "--bind", self.private_folder, private_folder)


@functools.cache
def why_not():
    """Why hosts cannot be made here, or None if they can."""
    if sys.platform != "linux":
        return "network namespaces need Linux"
    if missing := sorted({package for tool, package in _PACKAGES.items() if not _tool(tool)}):
        return f"install {' and '.join(missing)}"
    try:
        with Network(1) as network:
            network.hosts[0].cut_off()
    except RuntimeError as error:
        return f"it takes root or user namespaces, and a kernel with veth, bridges and nftables ({error})"
    return None


def _tool(name):
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")


def _namespace_of(pid):
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/net")
    return None


def _processes_in(namespace, but):
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [pid for pid in pids if pid != but and _namespace_of(pid) == namespace]


def _kill_all(find):
    # One may fork between the listing and the kill.
    while pids := find():
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def _hold():
    namespace = _namespace_of("self")
    # A new namespace has no other process. Anywhere else this would end processes that are not ours.
    if namespace is None or _processes_in(namespace, but=os.getpid()):
        sys.exit("This must run in a network namespace of its own")
    print("ready", flush=True)
    sys.stdin.readline()
    _kill_all(lambda: _processes_in(namespace, but=os.getpid()))


if __name__ == "__main__":
    _hold()
