"""Times one workload on CrypTen 0.4.1. `peers.py` starts this in CrypTen's own environment."""

import sys
import time
import types

import peer_job
import torch

# CrypTen imports a module that torch has dropped, and needs nothing from it here.
registration = types.ModuleType("torch.onnx._internal.registration")
registration.registry = None
sys.modules[registration.__name__] = registration

import crypten  # noqa: E402
from crypten.config import cfg  # noqa: E402

SCALE = 2**16


class Residual(crypten.nn.Module):
    def __init__(self, branch, shortcut):
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x):
        return self.branch(x) + (x if self.shortcut is None else self.shortcut(x))


def build(layers, arrays):
    modules = [build_one(layer, arrays) for layer in layers]
    return crypten.nn.Sequential(*modules) if modules else None


def build_one(layer, arrays):
    if layer["kind"] == "Residual":
        return Residual(build(layer["branch"], arrays), build(layer["shortcut"], arrays))
    if layer["kind"] == "AdaptiveAvgPool2d":
        return crypten.nn.GlobalAveragePool()
    arguments = {k: tuple(v) if isinstance(v, list) else v for k, v in layer["arguments"].items()}
    module = getattr(crypten.nn, layer["kind"])(**arguments)
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        tensor.data.copy_(arrays[layer["prefix"] + name])
    return module


def party(job, arrays, destination):
    torch.set_num_threads(1)
    model, inputs = build(job["layers"], arrays).encrypt(), crypten.cryptensor(arrays["inputs"])
    if job["loss"]:
        targets = crypten.cryptensor(arrays["targets"])
        loss = crypten.nn.MSELoss() if job["loss"] == "mse" else crypten.nn.CrossEntropyLoss()
    else:
        model.eval()  # This takes batch norm's inverse square roots, before the clock starts.

    def work():
        if not job["loss"]:
            with crypten.no_grad():
                return {"output": model(inputs)}
        model.zero_grad()
        loss(model(inputs), targets).backward()
        model.update_parameters(job["learning_rate"], grad_threshold=None)
        return dict(zip(job["parameters"], model.parameters(), strict=True))

    communicator, seconds = crypten.communicator.get(), []

    def run(is_counted):
        communicator.barrier()
        started, cfg.communicator.verbose = time.perf_counter(), is_counted
        results = work()
        cfg.communicator.verbose = False
        communicator.barrier()
        seconds.append(time.perf_counter() - started)
        return results

    # Its own decoder is off by one on some negative values.
    results = {name: (x.reveal().double() / SCALE).numpy() for name, x in run(True).items()}
    while communicator.broadcast_obj(peer_job.wants_another_run(job, seconds), 0):
        run(False)
    if communicator.get_rank() == 0:
        # Every message goes to or from this holder, the dealer's too, so its count is the total.
        sent = communicator.get_communication_stats()
        facts = {"seconds": seconds, "rounds": sent["rounds"], "bytes": sent["bytes"]}
        peer_job.write(destination, facts, results)


if __name__ == "__main__":
    source, destination, cfg.mpc.provider = sys.argv[1:]
    torch.set_num_threads(1)
    job, arrays = peer_job.read(source)
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    crypten.mpc.run_multiprocess(world_size=2)(party)(job, tensors, destination)
