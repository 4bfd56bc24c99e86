"""Times one workload on pfl 0.6. `federated.py` starts this in pfl's own environment."""

import contextlib
import itertools
import statistics
import sys
import time

import torch
from federated_workloads import BATCH_SIZE, WORKLOADS, loss_of
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel


class Clock(TrainingProcessCallback):
    def __init__(self):
        self.times = []

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.times.append(time.perf_counter())
        return False, Metrics()


def main(name, rounds):
    workload = WORKLOADS[name]
    module, clients = workload.build()
    module.loss = lambda x, y: torch.nn.functional.cross_entropy(module(x), y)
    module.metrics = lambda x, y: {"loss": Weighted(module.loss(x, y).item(), 1)}
    model = PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), lr=1.0))
    data = FederatedDataset.from_slices(clients, get_user_sampler("random", list(clients)))
    clock = Clock()
    with contextlib.redirect_stdout(sys.stderr):
        FederatedAveraging().run(
            # It evaluates in the first round alone, which is not timed.
            NNAlgorithmParams(rounds, rounds + 1, workload.clients_per_round, None),
            SimulatedBackend(training_data=data, val_data=None),
            model,
            NNTrainHyperParams(
                local_num_epochs=1, local_learning_rate=workload.lr, local_batch_size=BATCH_SIZE
            ),
            callbacks=[clock],
            send_metrics_to_platform=False,
        )
    seconds = statistics.median(b - a for a, b in itertools.pairwise(clock.times))
    print(seconds, loss_of(module, clients))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
