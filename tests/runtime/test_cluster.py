"""Real processes on loopback."""

import os
import select
import signal
import socket
import ssl
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from support import assert_matches, gradient_errors, plain, reals
from torch.nn import functional

import hushtorch as sy
from hushtorch import zoo
from hushtorch.runtime.transport.tls import Identity, secure
from hushtorch.runtime.virtual import MemoryTransport


@pytest.fixture
def share(cluster):
    ann, ben, _, dee = cluster
    return lambda target: target.share(ann, ben, crypto_provider=dee)


@pytest.mark.parametrize(("holders", "protocol"), [(2, "tree"), (3, "tree"), (2, "fss")])
@pytest.mark.parametrize("dealer", ["dee", None])
def test_a_training_step(cluster, holders, protocol, dealer):
    def share(target):
        return target.share(*cluster[:holders], crypto_provider=dealer, protocol=protocol)

    images, labels = torch.randn(16, 1, 28, 28), torch.randint(10, (16,))
    errors = gradient_errors(zoo.network2(), functional.cross_entropy, share, images, labels)
    assert max(errors) < 0.01


def test_each_worker_is_its_own_process(cluster):
    pids = {worker.pid for worker in cluster}
    assert len(pids) == len(cluster)
    assert pids <= {child.pid for child in psutil.Process().children()}
    assert {worker.address[0] for worker in cluster} == {"127.0.0.1"}


def test_traffic_is_the_protocols_cost_and_bypasses_the_coordinator(share, trio):
    count = 64_000
    alice, bob, dealer = trio
    for x in share(reals(count)), reals(count).share(alice, bob, crypto_provider=dealer):
        with sy.traffic() as both:
            with sy.traffic() as product:
                x * x
            with sy.traffic() as relu:
                x.relu()
        assert (product.rounds, relu.rounds, both.rounds) == (2, 4, 6)
        assert product.bytes == pytest.approx(2 * 32 * count, abs=500)
        assert product.dealer_bytes == pytest.approx(96 * count, abs=1000)
        assert relu.bytes == pytest.approx(2 * 13.125 * count, abs=500)
        assert relu.dealer_bytes == pytest.approx(59.75 * count, abs=500)
        assert 0 < both.coordinator_bytes < 2000


def test_large_frames_in_both_directions_do_not_deadlock(cluster):
    x = torch.arange(5_000_000)
    shared = x.share(*cluster[:3], crypto_provider=cluster[3])
    assert torch.equal((shared * shared).get(), x * x)


@pytest.mark.slow
@pytest.mark.parametrize(("holders", "dealer"), [(2, "dee"), (3, None)])
def test_large_parameters_that_share_a_round_do_not_deadlock(cluster, holders, dealer):
    sizes = 5_000_000, 3_000_000  # The first fills what a party reads ahead.
    weights = [torch.ones(n).share(*cluster[:holders], crypto_provider=dealer) for n in sizes]
    for each in weights:
        each.grad = each.clone()
    torch.optim.SGD(weights, lr=0.25).step()
    assert all((each.decrypt() - 0.75).abs().max() < 1e-5 for each in weights)


def test_shares_are_freed(cluster, share):
    before = [worker.object_count() for worker in cluster]
    x = share(reals(3))
    assert cluster[0].object_count() == before[0] + 1
    (x * x).relu().get()
    del x
    assert [worker.object_count() for worker in cluster] == before


def test_threads_can_use_one_cluster(share):
    def work(number):
        x = share(torch.tensor([number]))
        return [(x * x + i).get().item() for i in range(20)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [[n * n + i for i in range(20)] for n in range(8)]


@pytest.mark.parametrize("loser", [0, 1])
def test_a_step_that_fails_on_one_holder_spoils_only_its_results(cluster, share, loser):
    lost = share(reals(3_000_000))
    cluster[loser].clear_objects()
    spoilt = (lost * lost).relu()
    sy.synchronize()
    with pytest.raises(sy.WorkerError, match=f"{cluster[loser].id!r} no longer has"):
        spoilt.get()
    x = reals(5)
    assert_matches(share(x) * share(x), x * x)


def test_a_deferred_error_names_the_op_and_the_worker(share):
    x = share(reals(3))
    with pytest.raises(sy.WorkerError, match=r"aten\.mul failed on worker 'ann'"):
        (x.as_strided([9], [1]) * 2).get()
    assert plain(x).shape == (3,)


@pytest.mark.parametrize("dealer", ["dee", None])
def test_ctrl_c_leaves_the_cluster_usable(cluster, dealer, ctrl_c):
    values = reals(20_000)
    x = values.share(*cluster[:2], crypto_provider=dealer)
    for delay in torch.rand(15).mul(0.05).tolist():
        alarm = threading.Timer(delay, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
        with pytest.raises(KeyboardInterrupt):
            alarm.start()
            while alarm.is_alive():
                plain((x * values).relu())
            os.kill(os.getpid(), signal.SIGINT)  # Python drops one that lands in a __del__.
        alarm.join()
        assert_matches(x.relu(), values.relu())


def test_a_dealer_that_dies_while_keys_are_agreed_leaves_nobody_waiting(monkeypatch):
    send, sent = MemoryTransport.send, []

    def lossy(transport, peer, frame):
        sent.append((transport.owner, peer, type(frame.message).__name__))
        return 0 if sent[-1] == ("dying", "late", "Data") else send(transport, peer, frame)

    monkeypatch.setattr(MemoryTransport, "send", lossy)
    monkeypatch.setattr("hushtorch.runtime.coordinator.group.Group.peek", lambda group, ref: None)
    early, late, dying = (sy.VirtualWorker(id=name) for name in ("early", "late", "dying"))
    x = torch.ones(2).share(early, late, crypto_provider=dying).relu()
    assert ("late", "early", "Failure") in sent
    with pytest.raises(sy.WorkerError, match="'dying'"):
        x.get()


def test_a_forked_child_cannot_break_the_links(share):
    x = share(reals(4, 2))
    loader = torch.utils.data.DataLoader(
        x, num_workers=1, multiprocessing_context="fork", collate_fn=lambda rows: rows[0].decrypt()
    )
    with pytest.raises(sy.WorkerError, match="num_workers=0"):
        list(loader)
    assert plain(x).shape == (4, 2)


def test_virtual_and_real_workers_do_not_mix(cluster, trio):
    with pytest.raises(sy.PlacementError, match="cannot reach each other"):
        torch.ones(1).share(cluster[0], trio[0])


def test_strangers_are_turned_away_and_disturb_nobody(cluster, share):
    address = cluster[0].address
    server_certificate = ssl.PEM_cert_to_DER_cert(ssl.get_server_certificate(address))
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    with socket.create_connection(address) as silent, socket.create_connection(address, 30) as rude:
        rude.sendall(b"hello")
        assert rude.recv(1) in (b"", b"\x15")  # Closed, or a TLS alert.
        for context in anonymous, Identity().context([server_certificate], server=False):
            with secure(socket.create_connection(address), context) as connection:
                assert connection.version() == "TLSv1.3"
                with pytest.raises(OSError, match=r"(?i)certificate|unknown.ca|reset"):
                    connection.recv(1)
        assert plain(share(torch.ones(1)) * 2).item() == 2
        assert not select.select([silent], [], [], 0)[0]  # It was still stalling all that time.


def test_a_party_will_not_talk_to_a_server_with_another_certificate(cluster):
    with pytest.raises(ssl.SSLCertVerificationError):
        Identity().dial(cluster[0].address, Identity().certificate)


@pytest.mark.parametrize(
    ("ids", "cause"),
    [((), "name the workers"), ("aba", "repeated"), (["me"], "this script"), ([1.5], "string")],
)
def test_bad_ids(ids, cause):
    with pytest.raises(sy.UsageError, match=cause), sy.local_cluster(*ids):
        pass


def test_a_worker_that_cannot_start_is_named(monkeypatch):
    monkeypatch.setattr("hushtorch.workers.cluster._PROGRAM", "raise SystemExit(3)")
    with pytest.raises(sy.WorkerError, match=r"'a' failed to start.*3"), sy.local_cluster("a", "b"):
        pass


@pytest.mark.slow
def test_a_dead_process_is_named_and_nothing_hangs():
    with sy.local_cluster(*"abcdef") as workers:
        alive = [*workers]
        for role in range(3):  # The first holder dies, then a last holder, then a dealer.
            first, last, dealer = alive[:3]
            victim = alive.pop(role)
            x = reals(300_000).share(first, last, crypto_provider=dealer)
            with pytest.raises(sy.WorkerError, match=f"worker {victim.id!r} is gone"):
                for step in range(50):
                    x = x.relu()
                    if step == 3:
                        os.kill(victim.pid, signal.SIGKILL)
                x.get()
            y = torch.tensor([3]).share(alive[0], alive[2], crypto_provider=alive[1])
            assert plain(y * y).item() == 9
    assert not any(psutil.pid_exists(worker.pid) for worker in workers)
    with pytest.raises(sy.WorkerError, match="has closed"):
        y.get()


@pytest.mark.slow
def test_a_script_with_no_main_guard_leaves_no_process_even_when_killed(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent("""
            import sys, torch, hushtorch as sy
            with sy.traffic() as sent, sy.local_cluster("a", "b") as (a, b):
                x = sy.share(torch.tensor([6]), a, b)
                x * x
            with sy.local_cluster("a", "b") as (a, b):
                print(sent.rounds, a.pid, b.pid, flush=True)
                sys.stdin.read()
        """)
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], **pipes) as process:
        rounds, *pids = map(int, process.stdout.readline().split())
        workers = [psutil.Process(pid) for pid in pids]
        process.kill()
    assert rounds == 2
    _, alive = psutil.wait_procs(workers, timeout=30)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)


def test_a_worker_that_hangs_as_it_starts_is_named(monkeypatch):
    monkeypatch.setattr("hushtorch.workers.cluster._PROGRAM", "input()")
    monkeypatch.setattr("hushtorch.workers.cluster._START_SECONDS", 0)
    with (
        pytest.raises(sy.WorkerError, match="'a' did not start within 1 s"),
        sy.local_cluster("a", timeout=1),
    ):
        pass
