"""The control plane, on real sockets."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from smrun.base.errors import JobError
from smrun.cluster.link import Cluster, Ended, Settings
from smrun.cluster.messages import MAX_BYTES, Beat, News, job_token, parse
from smrun.cluster.network import free_port, interface
from smrun.diagnose.model import Verdict

HOSTS = ("127.0.0.1", "127.0.0.2", "127.0.0.3")


def settings(host, port, **more):
    return Settings(job_name="job", host=host, hosts=HOSTS, leader=HOSTS[0], port=port, **more)


def on_all(hosts, work):
    with ThreadPoolExecutor(len(hosts)) as pool:
        return list(pool.map(work, hosts))


def test_hosts_agree_and_share_one_verdict_among_strangers_and_junk():
    port = free_port()
    clusters = [Cluster(settings(host, port)) for host in HOSTS]
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.connect(f"tcp://{HOSTS[0]}:{port}")
        other_job = Beat(
            token=job_token("other", HOSTS), host=HOSTS[1], serial=10**6, abort=Verdict(exit_code=9)
        )
        for data in (msgspec.json.encode(other_job), b"\xff{", b"x" * (MAX_BYTES + 1)):
            stranger.send(data)
        stranger.close(linger=2000)
    with socket.create_connection((HOSTS[0], port)) as knock:
        knock.sendall(b"GET / HTTP/1.0\r\n\r\n")

    def ending(cluster):
        with contextlib.suppress(Ended):
            cluster.agree("sum", int(cluster.host[-1]), lambda offers: sum(offers.values()), int, int)
            if cluster.host == HOSTS[2]:
                cluster.abort(Verdict(exit_code=7))
            cluster.agree("never reached by one", None, len, None, int)
        cluster.leave()
        return cluster.heard("sum", int), cluster.verdict.exit_code

    assert on_all(clusters, ending) == [(6, 7)] * 3


@pytest.mark.parametrize(("present", "named"), [((0, 1), HOSTS[2]), ((1, 2), HOSTS[0])])
def test_a_host_that_never_comes_is_named_on_the_others(present, named):
    port = free_port()

    def work(place):
        cluster = Cluster(settings(HOSTS[place], port, join_timeout=3))
        with pytest.raises(Ended):
            cluster.agree("never", None, len, None, int)
        cluster.leave()
        return cluster.verdict.host, cluster.verdict.diagnosis.cause

    assert on_all(present, work) == [(named, "rendezvous-failure")] * 2


def test_a_port_in_use_says_what_to_change():
    with socket.create_server((HOSTS[0], 0)) as taken, pytest.raises(JobError, match="MASTER_PORT"):
        Cluster(settings(HOSTS[0], taken.getsockname()[1]))


def test_an_interface_that_does_not_exist_is_replaced():
    assert interface("eth99", None, None) == interface("eth99", None, "127.0.0.2") == "lo"


FIELDS = st.sampled_from(
    ["host", "serial", "heard", "step", "offer", "status", "abort", "done", "first", "decisions"]
)
VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=4), lambda inner: st.lists(inner, max_size=2), max_leaves=4
)


@given(
    st.binary(max_size=40)
    | st.dictionaries(FIELDS, VALUES).map(lambda fields: msgspec.json.encode(fields | {"token": "t"}))
)
def test_any_bytes_are_a_well_typed_message_or_nothing(data):
    beat, news = parse(data, Beat, "t"), parse(data, News, "t")
    assert beat is None or (isinstance(beat.host, str) and beat.serial >= 0)
    assert news is None or news.first >= 0
    assert parse(data, Beat, "another job") is None


def test_a_message_at_the_limit_passes_and_one_past_it_does_not():
    empty = len(msgspec.json.encode(Beat(token="t", host="", serial=1)))
    for extra, passes in ((0, True), (1, False)):
        data = msgspec.json.encode(Beat(token="t", host="x" * (MAX_BYTES - empty + extra), serial=1))
        assert bool(parse(data, Beat, "t")) == passes
