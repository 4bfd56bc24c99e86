"""What the processes of a fault trial run: a worker that notes its masks, and a coordinator."""

import collections
import json
import os
import random
import socket
import time
from pathlib import Path

import torch
import torch._dynamo  # An optimizer imports it, which takes longer than a whole run.

import hushtorch as sy
from hushtorch.cli.main import main as hushtorch
from hushtorch.deployment.logs import log_to_stderr
from hushtorch.ring import prg, probes
from hushtorch.runtime.transport.messages import Free
from hushtorch.runtime.transport.tls_transport import TlsTransport

EPOCHS = 3


def main(arguments):
    if arguments[0] == "worker":
        note_masks(Path(arguments[-1]).parent)
        return hushtorch(arguments)
    log_to_stderr()
    cluster_file, name, *point = arguments
    try:
        with sy.connect(cluster_file) as cluster:
            try:
                train(cluster, name, Progress(*point))
            except sy.WorkerError as error:
                say("error", str(error))
                raise
    except sy.WorkerError:
        return 1
    return 0


def note_masks(folder):
    """Each session writes down the start of everything that it draws."""
    draw = prg.PRG.draw

    def noted(generator, shape):
        values = draw(generator, shape)
        with (folder / f"{os.getpid()}.masks").open("ab") as file:
            file.write(values.flatten()[:1].numpy().tobytes())
        return values

    prg.PRG.draw = noted
    # A checksum's weights are public, and the same in every session.
    probes.PRG = type("PublicPRG", (prg.PRG,), {"draw": draw})
    if (folder / "repeat-keys").exists():  # The bug that the notes are there to catch.
        prg.os = type("os", (), {"urandom": random.Random(0).randbytes})


def say(event, value):
    print(json.dumps([event, value, time.time()]), flush=True)


class Progress:
    """Counts the commands of each phase. At the chosen one, it waits for the test's fault."""

    def __init__(self, phase=None, count=0, port=0):
        self.phase, self.counts = "training", collections.Counter()
        send = TlsTransport.send

        def counted(transport, peer, frame):
            size = send(transport, peer, frame)
            if not isinstance(frame.message, Free):  # When those go is up to the collector.
                self.counts[self.phase] += 1
                if (self.phase, self.counts[self.phase]) == (phase, int(count)):
                    transport.flush()  # So one holder may have a command that the other never gets.
                    with socket.create_connection(("127.0.0.1", int(port))) as test:
                        test.recv(1)
            return size

        TlsTransport.send = counted


def train(cluster, name, progress):
    sy.TorchHook(torch)
    torch.manual_seed(0)
    holders, dealer = cluster.holders, cluster.dealer

    def share(value):
        return value.fix_precision().share(*holders, crypto_provider=dealer)

    def pooled(tag, prepare):
        return torch.cat([share(prepare(*each.search("rows", tag))).get() for each in holders])

    inputs = pooled("#inputs", lambda rows: rows)
    signs = pooled("#labels", lambda labels: labels.unsqueeze(1) * 2.0 - 1)
    model = share(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    state, done = {"model": model, "optimizer": optimizer}, 0
    if sy.has_save(name, workers=holders):
        done = sy.load(name, state)["epoch"]
    say("loaded", done)
    for epoch in range(done + 1, EPOCHS + 1):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), signs).backward()
        optimizer.step()
        progress.phase = "save"
        sy.save(state | {"epoch": epoch}, name)
        say("saved", epoch)
        progress.phase = "training"
    with torch.no_grad():
        right = (model(inputs) * signs > 0).sum()
        progress.phase = "release"
        say("right", right.decrypt().item())
        say("scores", model(inputs).decrypt().flatten().tolist())
    say("counts", progress.counts)
