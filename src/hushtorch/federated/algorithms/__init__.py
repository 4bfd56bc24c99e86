"""One file for each algorithm or family. base.py has the methods that they override."""

from hushtorch.federated.algorithms.base import Algorithm
from hushtorch.federated.algorithms.ditto import Ditto
from hushtorch.federated.algorithms.fedavg import FedAvg, FedSGD
from hushtorch.federated.algorithms.fedbuff import FedBuff
from hushtorch.federated.algorithms.feddane import FedDANE
from hushtorch.federated.algorithms.fednova import FedNova
from hushtorch.federated.algorithms.fedopt import FedAdagrad, FedAdam, FedAvgM, FedYogi
from hushtorch.federated.algorithms.fedprox import FedProx
from hushtorch.federated.algorithms.fedsvrg import FedSVRG, PipelinedFedSVRG
from hushtorch.federated.algorithms.fine_tune import FineTune
from hushtorch.federated.algorithms.gradient_sums import DiscountedGradients, FixedSteps, InnerOuter
from hushtorch.federated.algorithms.robust import RFA, Krum, Median, TrimmedMean
from hushtorch.federated.algorithms.scaffold import Scaffold
from hushtorch.federated.algorithms.superquantile import Superquantile

__all__ = [
    "ALGORITHMS",
    "RFA",
    "Algorithm",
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
    "Scaffold",
    "Superquantile",
    "TrimmedMean",
]

ALGORITHMS: dict[str, type[Algorithm]] = {
    name.lower(): globals()[name] for name in __all__ if name not in ("ALGORITHMS", "Algorithm")
}
"""The built-in algorithms, by the names that `hushtorch federate --algorithm` takes."""
