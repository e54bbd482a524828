"""Hosts whose names are loopback addresses, as Debian and Ubuntu set them up."""

import os
import shlex
import shutil
import subprocess
import sys
from ipaddress import IPv4Address

import pytest

from pipeline.distributed.gloo_interface import _interface_to

JOIN = """
from pipeline.training import cluster
cluster._timeout = lambda seconds: cluster.timedelta(seconds=seconds)
print(cluster.Cluster.join("cpu", 60, False).sum(1))
"""
# Two network namespaces, joined to each other and to nothing else. Each has its own name and /etc/hosts.
TWO_HOSTS = """
host() {
    hostname node$1; mount --bind hosts$1 /etc/hosts; ip link set lo up
    until ip address add 10.9.0.$(($1 + 1))/24 dev link$1 2> /dev/null; do sleep 0.1; done
    ip link set link$1 up
    RANK=$1 $JOIN
}
export -f host
unshare --net --uts --mount bash -c 'touch ready; host 1' &
until [ -e ready ]; do sleep 0.1; done
ip link add link0 type veth peer name link1 netns $!
host 0; wait
"""
ROUTES = """Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT
slow 00000000 0100000A 0003 0 0 600 00000000 0 0 0
eth0 00000000 0100000A 0003 0 0 100 00000000 0 0 0
ib0 0000090A 00000000 0001 0 0 0 0000FFFF 0 0 0
"""


@pytest.mark.parametrize(("first", "interface"), [("10.9.3.4", "ib0"), ("10.8.0.1", "eth0"), ("127.0.1.1", "eth0")])
def test_the_narrowest_and_cheapest_route_wins(first, interface):
    assert _interface_to(IPv4Address(first), ROUTES) == interface


@pytest.mark.acceptance
def test_ranks_on_two_such_hosts_meet(tmp_path):
    alone = ["unshare", "--net", "--uts", "--mount"]
    can_link = "ip", "link", "add", "link0", "type", "veth", "peer", "name", "link1"
    if not all(map(shutil.which, ("unshare", "ip"))) or subprocess.run([*alone, *can_link]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    for own in (0, 1):
        (tmp_path / f"hosts{own}").write_text(f"127.0.1.1 node{own}\n10.9.0.{2 - own} node{1 - own}\n")
    (tmp_path / "join.py").write_text(JOIN)
    environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    environment |= {"WORLD_SIZE": "2", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
    environment["JOIN"] = shlex.join([sys.executable, "join.py"])
    done = subprocess.run([*alone, "bash", "-c", TWO_HOSTS], cwd=tmp_path, env=environment, capture_output=True)
    assert done.stdout.count(b"[2.0]") == 2, done.stderr.decode()
