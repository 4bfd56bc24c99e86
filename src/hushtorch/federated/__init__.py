"""Federated learning: training one model on data that stays with many clients.

`simulate` runs the clients in this process, and `train` runs them on the owners' workers. To
read the code of a round, start with `server.py`.
"""

# ruff: noqa: F403, F405 (each of these two packages lists its public names in its own `__all__`)
from hushtorch.federated.aggregation.privacy import DifferentialPrivacy
from hushtorch.federated.aggregation.secure import SecureAggregation
from hushtorch.federated.algorithms import *
from hushtorch.federated.algorithms.base import Round
from hushtorch.federated.clients import *
from hushtorch.federated.clock import Clock
from hushtorch.federated.compression import Quantize, TopK
from hushtorch.federated.history import Record, Result, RunRefused, Scores
from hushtorch.federated.local.cohort import Cohort
from hushtorch.federated.local.step import Step
from hushtorch.federated.losses import next_token_cross_entropy, token_cross_entropy
from hushtorch.federated.metrics import plot, write_metrics
from hushtorch.federated.named_metrics import auc, balanced_accuracy, f1
from hushtorch.federated.remote.training import train
from hushtorch.federated.rescale import Rescale
from hushtorch.federated.simulator.simulation import simulate

__all__ = [
    "ALGORITHMS",
    "RFA",
    "Algorithm",
    "Clients",
    "Clock",
    "Cohort",
    "DifferentialPrivacy",
    "DiscountedGradients",
    "Ditto",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedBuff",
    "FedDANE",
    "FedNova",
    "FedProx",
    "FedSGD",
    "FedSVRG",
    "FedYogi",
    "FineTune",
    "FixedSteps",
    "InnerOuter",
    "Krum",
    "Median",
    "PipelinedFedSVRG",
    "Quantize",
    "Record",
    "Rescale",
    "Result",
    "Round",
    "RunRefused",
    "Scaffold",
    "Scores",
    "SecureAggregation",
    "Step",
    "Superquantile",
    "TopK",
    "TrimmedMean",
    "auc",
    "balanced_accuracy",
    "f1",
    "load_csv",
    "load_csv_folder",
    "load_leaf",
    "next_token_cross_entropy",
    "partition",
    "plot",
    "shakespeare",
    "simulate",
    "synthetic",
    "token_cross_entropy",
    "train",
    "write_metrics",
]
