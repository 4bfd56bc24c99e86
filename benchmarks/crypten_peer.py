"""Times one workload on CrypTen 0.4.1. `run.py` starts this in CrypTen's own environment."""

import sys
import time
import types

import torch

# CrypTen imports a module that torch has dropped, and needs nothing from it here.
registration = types.ModuleType("torch.onnx._internal.registration")
registration.registry = None
sys.modules[registration.__name__] = registration

import crypten  # noqa: E402
from crypten.config import cfg  # noqa: E402

SCALE = 2**16


def build(job):
    layers = [getattr(crypten.nn, name)(*arguments) for name, arguments in job["layers"]]
    model = crypten.nn.Sequential(*layers)
    for parameter, values in zip(model.parameters(), job["weights"], strict=True):
        parameter.data.copy_(values)
    return model.encrypt()


def party(job, destination):
    torch.set_num_threads(1)
    model, inputs = build(job), crypten.cryptensor(job["inputs"])
    if job["loss"]:
        targets = crypten.cryptensor(job["one_hot"])
        loss = crypten.nn.MSELoss() if job["loss"] == "mse" else crypten.nn.CrossEntropyLoss()

    def work():
        if not job["loss"]:
            with crypten.no_grad():
                return [model(inputs)]
        model.zero_grad()
        loss(model(inputs), targets).backward()
        model.update_parameters(job["learning_rate"], grad_threshold=None)
        return list(model.parameters())

    # Its own decoder is off by one on some negative values.
    results = [each.reveal().double() / SCALE for each in work()]
    communicator, seconds = crypten.communicator.get(), []
    for _ in range(job["repeats"]):
        communicator.barrier()
        started = time.perf_counter()
        work()
        communicator.barrier()
        seconds.append(time.perf_counter() - started)
    if communicator.get_rank() == 0:
        torch.save({"seconds": seconds, "results": results}, destination)


if __name__ == "__main__":
    source, destination, cfg.mpc.provider = sys.argv[1:]
    torch.set_num_threads(1)
    crypten.mpc.run_multiprocess(world_size=2)(party)(torch.load(source), destination)
