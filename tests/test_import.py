"""What is imported, and when. Only a fresh process can show that."""

import subprocess
import sys

import pytest

from hushtorch import data
from hushtorch import federated as fl
from hushtorch.cli import choices
from hushtorch.cli.federate.models import MODEL_NAMES
from hushtorch.cli.models import GENERAL_MODELS
from hushtorch.cli.train.job import LOSSES
from hushtorch.deployment.keys import DEFAULT_DAYS
from hushtorch.federated.clients.leaf import LEAF_SETS
from hushtorch.federated.clients.partitioning import PARTITIONS
from hushtorch.ring.encoding import DEFAULT_PRECISION

COMMANDS = ["demo", "train", "infer", "generate", "federate", "worker", "certs", "approve", "run"]

# Importing torch takes seconds, so one process does it, and forks for each program it reads.
FORKING = """
import ast, os, sys, traceback, torch
for line in sys.stdin:
    if not os.fork():
        try:
            exec(ast.literal_eval(line), {})
            print("passed", flush=True)
        except BaseException:
            print(repr(traceback.format_exc()), flush=True)
        os._exit(0)
    if os.wait()[1]:
        print("crashed", flush=True)
"""

FIRST_USES = {
    "star": """
        from hushtorch import *
        from hushtorch.api import __all__
        assert len(__all__) > 50 and set(__all__) <= set(dir())
    """,
    "dir": """
        import hushtorch as sy
        assert {"share", "TorchHook", "federated", "zoo", "__version__"} <= set(dir(sy))
    """,
    "subpackages": """
        import hushtorch as sy
        assert sy.tensors.conversions.share is sy.share
        assert sy.federated.simulate and sy.data.load and sy.zoo.mlp and sy.pysyft.install
    """,
    "a subpackage after another": """
        import hushtorch.data
        assert hushtorch.federated.simulate and hushtorch.share
    """,
    "a mistyped name": """
        import hushtorch as sy
        assert not hasattr(sy, "shaer") and not hasattr(sy, "comm_total")
    """,
    "comm_total": """
        import torch, hushtorch as sy
        sy.comm_total = 5
        a, b, c = (sy.VirtualWorker(id=name) for name in "abc")
        sy.share(torch.ones(1000), a, b, crypto_provider=c).relu()
        assert sy.comm_total > 16_000
    """,
    "deleting comm_total": """
        import hushtorch as sy
        del sy.comm_total
    """,
    "replacing a name": """
        import hushtorch as sy
        sy.share = print
        assert sy.get and sy.share is print
    """,
    "syft": """
        from hushtorch.pysyft import install
        install()
        import syft
        assert syft.VirtualWorker(id="a").search("#x") == []
    """,
    "the table of handlers": """
        import torch
        from hushtorch.tensors.conversions import share
        from hushtorch.workers import VirtualWorker
        a, b, c = (VirtualWorker(id=name) for name in "abc")
        assert share(torch.ones(2), a, b, crypto_provider=c).reveal_to(a).get().sum() == 2
    """,
    "the modules of workers": """
        from hushtorch.workers.cluster import local_cluster
        from hushtorch.workers.saves import SERVICE, Saves
        from hushtorch.workers.virtual import VirtualWorker, local_worker
        from hushtorch.workers.worker import Worker
        import torch, hushtorch as sy
        assert Worker is sy.Worker and local_cluster is sy.local_cluster
        pointer = sy.send(torch.ones(1), VirtualWorker(id="a"))
        assert all(isinstance(w, Worker) for w in (pointer.location, pointer.owner, local_worker))
    """,
    "inside torch's modes": """
        import gc, torch, hushtorch as sy
        state = torch.get_rng_state()
        with torch.inference_mode(), torch.device("meta"):
            sy.share
        assert torch.equal(state, torch.get_rng_state())
        kept = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        assert not any(each.is_meta or each.is_inference() for each in kept)
    """,
    "no optional package": """
        import sys
        before = set(sys.modules)
        import hushtorch.cli.demo, hushtorch.cli.federate.command, hushtorch.cli.train.command
        hushtorch.share
        optional = {"tqdm", "matplotlib", "safetensors", "PIL", "huggingface_hub", "sklearn"}
        assert not (set(sys.modules) - before) & (optional | {"dp_accounting"})
    """,
}


@pytest.fixture(scope="module")
def run_fresh():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", FORKING], **pipes) as parent:

        def run(program):
            print(repr(f"if True:{program}"), file=parent.stdin, flush=True)
            return parent.stdout.readline().strip()

        yield run


@pytest.mark.parametrize("use", FIRST_USES)
def test_anything_may_be_the_first_use(run_fresh, use):
    assert run_fresh(FIRST_USES[use]) == "passed"


@pytest.mark.parametrize(
    "module", ["federated", "zoo", "cli.worker", "cli.approve", "cli.certs", "cli.run"]
)
def test_any_module_may_be_imported_first(run_fresh, module):
    assert run_fresh(f"import hushtorch.{module}; hushtorch.share") == "passed"


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--help"], 0, "usage: hushtorch"),
        (["--version"], 0, "."),
        ([], 2, "COMMAND"),
        (["train", "--model", "mlp", "--epohcs", "3"], 2, "--epohcs"),
        (["federate", "--partition", "even"], 2, "dirichlet"),
        *(([name, "--help"], 0, f"usage: hushtorch {name}") for name in COMMANDS),
    ],
    ids=str,
)
def test_flags_are_parsed_with_the_standard_library_alone(arguments, status, text):
    program = """if True:
        import runpy, sys
        before = set(sys.modules)
        try:
            runpy.run_module("hushtorch", run_name="__main__")
        finally:
            packages = {name.partition(".")[0] for name in set(sys.modules) - before}
            print(*packages - sys.stdlib_module_names, file=sys.stderr)
    """
    command = [sys.executable, "-c", program, *arguments]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == status
    assert text in (ran.stderr if status else ran.stdout)
    assert ran.stderr.splitlines()[-1] == "hushtorch"


def test_the_flags_offer_what_the_library_has():
    for offered, known in [
        (choices.MODELS, GENERAL_MODELS),
        (choices.LEAF_MODELS + choices.MODELS, MODEL_NAMES),
        (choices.DATA_SETS, data.NAMES),
        (choices.LEAF_SETS, LEAF_SETS),
        (choices.PARTITIONS, PARTITIONS),
        (choices.LOSSES, LOSSES),
        (choices.ALGORITHMS, fl.ALGORITHMS),
    ]:
        assert offered == tuple(known), "cli/choices.py is out of date"
    assert (choices.DEFAULT_PRECISION, choices.DEFAULT_DAYS) == (DEFAULT_PRECISION, DEFAULT_DAYS)
