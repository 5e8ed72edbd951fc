"""Wherever the user's group connects, instep's private channel does, or the error names the setting."""

import pytest

from host_jobs import SCRIPTS, STORE_PORT, assert_all_succeed, assert_no_alarm

pytestmark = [pytest.mark.hosts, pytest.mark.slow]

MEET = SCRIPTS / "meet.py"


def assert_they_meet(tasks):
    assert_all_succeed(tasks)
    for rank, task in enumerate(tasks):
        assert f"rank {rank} got {sum(range(len(tasks) + 1))} " in task.output
    assert_no_alarm(tasks)


def assert_they_name_the_setting(tasks):
    for task in tasks:
        assert task.status() == 1
        assert "GLOO_SOCKET_IFNAME" in task.wait_for(r"instep\.\S+Error: (?s:.*)")[0]


@pytest.fixture
def firewalled(make_hosts):
    """Two hosts with two interfaces. Their names lead to eth0, where only the store can be reached."""
    hosts = make_hosts(2, interfaces=2)
    rules = f'tcp sport {STORE_PORT} accept; tcp dport {STORE_PORT} accept; iifname "eth0" drop'
    for host in hosts:
        host.nft(
            f"table inet firewall {{ chain arriving {{ type filter hook input priority 0; {rules}; }}; }}"
        )
    return hosts


@pytest.mark.parametrize(
    ("way", "environ"),
    [
        ("launch", {"GLOO_SOCKET_IFNAME": "eth1"}),
        ("gloo-on-eth1", {"NCCL_SOCKET_IFNAME": "eth0"}),
        ("not-gloo", {"GLOO_SOCKET_IFNAME": "eth1", "NCCL_SOCKET_IFNAME": "eth0"}),
        ("not-gloo", {"NCCL_SOCKET_IFNAME": "eth1"}),
        ("not-gloo", {"NCCL_SOCKET_IFNAME": "^eth0,lo"}),
    ],
    ids=["launch", "the-groups-own", "gloos-before-nccls", "nccls", "nccls-exclusions"],
)
def test_the_chosen_interface_is_used(firewalled, start, way, environ):
    assert_they_meet(start.by_hand(firewalled, [MEET, way], **environ))


def test_with_none_chosen_the_way_to_the_store_is_used(make_hosts, start):
    hosts = make_hosts(2, interfaces=2)
    hosts[1].cut_off("eth0")
    assert_they_meet(start.by_hand(hosts, [MEET, "not-gloo"], MASTER_ADDR=hosts[0].address("eth1")))


def test_an_interface_that_drops_the_connection(firewalled, start):
    assert_they_name_the_setting(start.by_hand(firewalled, [MEET, "not-gloo", "--deadline=6"]))


def test_an_interface_that_refuses_the_connection(make_hosts, start):
    tasks = start.by_hand(make_hosts(2), [MEET, "not-gloo", "--deadline=6"], GLOO_SOCKET_IFNAME="lo")
    assert_they_name_the_setting(tasks)


class TestNamesThatResolveToLoopback:
    """host0 finds the store under its own name, so on loopback, and must not offer that address."""

    def test_launch_under_srun(self, make_hosts, start):
        assert_they_meet(start.srun(make_hosts(2, loopback_names=True), [MEET, "launch"], per_host=2))

    def test_launch_under_torchrun(self, make_hosts, start):
        assert_they_meet(start.torchrun(make_hosts(2, loopback_names=True), [MEET, "launch"]))

    @pytest.mark.parametrize("way", ["gloo-on-eth1", "not-gloo"])
    def test_beside_the_users_group(self, make_hosts, start, way):
        assert_they_meet(start.by_hand(make_hosts(2, interfaces=2, loopback_names=True), [MEET, way]))
