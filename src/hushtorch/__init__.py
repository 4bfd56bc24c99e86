"""PyTorch on data that you may not see. Importing this package changes nothing in torch."""

from importlib.metadata import version

from hushtorch.errors import (
    HushError,
    PlacementError,
    PrivacyError,
    RangeError,
    RangeWarning,
    UnsupportedError,
    UsageError,
    WorkerError,
)
from hushtorch.pysyft.hook import TorchHook
from hushtorch.tensors.conversions import (
    cross_entropy,
    decrypt,
    encrypt,
    fix_precision,
    float_precision,
    get,
    share,
)
from hushtorch.tensors.fixed import FixedTensor
from hushtorch.tensors.shared import SharedTensor
from hushtorch.workers.cluster import local_cluster
from hushtorch.workers.messages import Traffic
from hushtorch.workers.traffic import synchronize, traffic
from hushtorch.workers.virtual import VirtualWorker, local_worker
from hushtorch.workers.worker import Worker

__version__ = version("hushtorch")

__all__ = [
    "FixedTensor",
    "HushError",
    "PlacementError",
    "PrivacyError",
    "RangeError",
    "RangeWarning",
    "SharedTensor",
    "TorchHook",
    "Traffic",
    "UnsupportedError",
    "UsageError",
    "VirtualWorker",
    "Worker",
    "WorkerError",
    "cross_entropy",
    "decrypt",
    "encrypt",
    "fix_precision",
    "float_precision",
    "get",
    "local_cluster",
    "local_worker",
    "share",
    "synchronize",
    "traffic",
]
