"""The public names of `hushtorch`, which the package takes from here at its first use."""

from hushtorch.accounting import Privacy
from hushtorch.deployment.connection import Cluster, connect
from hushtorch.errors import (
    ConfigError,
    DataError,
    DataWarning,
    HushError,
    PlacementError,
    PrivacyError,
    RangeError,
    RangeWarning,
    UnsupportedError,
    UsageError,
    WorkerError,
)
from hushtorch.federated.pointers.averaging import Optims, federated_avg
from hushtorch.federated.pointers.datasets import BaseDataset, FederatedDataset, federate
from hushtorch.federated.pointers.loader import FederatedDataLoader
from hushtorch.federated.remote.plans import aggregate
from hushtorch.generation.loop import generate
from hushtorch.pysyft.hook import TorchHook
from hushtorch.pysyft.websockets import WebsocketClientWorker, WebsocketServerWorker
from hushtorch.runtime.coordinator.traffic import synchronize, traffic
from hushtorch.runtime.transport.messages import Traffic
from hushtorch.tables.column import SharedColumn
from hushtorch.tables.glm_result import GLMResult
from hushtorch.tables.groups import SharedGroups
from hushtorch.tables.sharing import share_table
from hushtorch.tables.table import SharedTable
from hushtorch.tensors.conversions import (
    cross_entropy,
    decrypt,
    encrypt,
    fix_precision,
    float_precision,
    share,
)
from hushtorch.tensors.dry_run import dry_run
from hushtorch.tensors.fixed import FixedTensor
from hushtorch.tensors.pointer import RemoteTensor
from hushtorch.tensors.preprocessing import preprocess
from hushtorch.tensors.releases import check, request, reveal_to
from hushtorch.tensors.remote.identity import describe, tag
from hushtorch.tensors.remote.movement import get, get_, move, send, send_
from hushtorch.tensors.remote.plans import Plan, PlanPointer, func2plan
from hushtorch.tensors.remote.search import PrivateGridNetwork, borrow
from hushtorch.tensors.saving import delete_save, has_save, load, save
from hushtorch.tensors.shared import SharedTensor
from hushtorch.tensors.shuffling import shuffle
from hushtorch.training.fitting import fit, predict
from hushtorch.training.hosted import HostedDataset
from hushtorch.training.result import FitResult
from hushtorch.workers import VirtualWorker, Worker, local_cluster, local_worker

__all__ = [
    "BaseDataset",
    "Cluster",
    "ConfigError",
    "DataError",
    "DataWarning",
    "FederatedDataLoader",
    "FederatedDataset",
    "FitResult",
    "FixedTensor",
    "GLMResult",
    "HostedDataset",
    "HushError",
    "Optims",
    "PlacementError",
    "Plan",
    "PlanPointer",
    "Privacy",
    "PrivacyError",
    "PrivateGridNetwork",
    "RangeError",
    "RangeWarning",
    "RemoteTensor",
    "SharedColumn",
    "SharedGroups",
    "SharedTable",
    "SharedTensor",
    "TorchHook",
    "Traffic",
    "UnsupportedError",
    "UsageError",
    "VirtualWorker",
    "WebsocketClientWorker",
    "WebsocketServerWorker",
    "Worker",
    "WorkerError",
    "aggregate",
    "borrow",
    "check",
    "connect",
    "cross_entropy",
    "decrypt",
    "delete_save",
    "describe",
    "dry_run",
    "encrypt",
    "federate",
    "federated_avg",
    "fit",
    "fix_precision",
    "float_precision",
    "func2plan",
    "generate",
    "get",
    "get_",
    "has_save",
    "load",
    "local_cluster",
    "local_worker",
    "move",
    "predict",
    "preprocess",
    "request",
    "reveal_to",
    "save",
    "send",
    "send_",
    "share",
    "share_table",
    "shuffle",
    "synchronize",
    "tag",
    "traffic",
]
