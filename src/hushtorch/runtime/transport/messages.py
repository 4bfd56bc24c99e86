"""Every message between parties.

A message's tag is its class's name, unless the class gives one. Any change to a tag or a field
needs a higher `PROTOCOL` in `deployment/handshake.py`.
"""

from collections.abc import Sequence
from typing import TypeAlias

import msgspec
from torch import Tensor

from hushtorch.ring.words import Shape
from hushtorch.runtime.aten.specs import Spec
from hushtorch.runtime.aten.templates import Item, Scalar
from hushtorch.runtime.op import Op
from hushtorch.runtime.transport.names import COORDINATOR as COORDINATOR

WorkerId: TypeAlias = str | int


class _Record(msgspec.Struct, frozen=True, array_like=True):
    pass


class Roles(_Record, frozen=True):
    holders: tuple[WorkerId, ...]
    dealer: WorkerId


class Ref(_Record, frozen=True):
    """A strided view of a stored share."""

    id: int
    shape: Shape
    strides: Shape
    offset: int


class Traffic(msgspec.Struct, array_like=True):
    """What was sent: whole frames, before TLS."""

    rounds: int = 0
    """Openings among holders."""
    bytes: int = 0
    """From worker to worker, both ways, except what the dealer sends."""
    dealer_bytes: int = 0
    """From the dealer, also when the script deals."""
    coordinator_bytes: int = 0
    """Commands, inputs and results: to and from the script."""

    def add(self, other: "Traffic") -> None:
        """Adds another's counts to these, in place.

        Args:
            other: The counts to add.
        """
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class Metadata(_Record, frozen=True):
    tags: list[str]
    description: str | None
    names: tuple[str, ...] = ()
    """For hosted samples: the inputs' columns, or the classes that the labels number."""

    @staticmethod
    def of(tensor: Tensor) -> "Metadata":
        return Metadata(sorted(vars(tensor).get("tags") or ()), vars(tensor).get("description"))


class SearchHit(_Record, frozen=True):
    id: int
    spec: Spec
    label: Metadata


class Recipient(_Record, frozen=True):
    id: WorkerId
    holders: tuple[WorkerId, ...]
    scale: int
    dtype: str
    alarm: int | None = None
    """If the value has an alarm, the id under which to keep its two bits for the coordinator."""


class ReleaseSpec(_Record, frozen=True):
    """The values that would leave their workers, and who would get them."""

    recipient: WorkerId
    shares: Sequence[Ref] = ()
    tensors: Sequence[int] = ()
    template: bytes | None = None
    """If set, only this op's answer on `tensors` would leave: numbers, and its results' shapes."""
    numbers: Sequence[Scalar] = ()


class _Message(_Record, frozen=True, tag=True):
    step: int
    """The command's sequence number. It tags all that is sent for it, and is the PRGs' nonce."""


class Join(_Message, frozen=True):
    """Form a group, and agree on its keys. The group is then known by this step's number."""

    roles: Roles


class Run(Op[Ref], frozen=True, tag=True):
    """Run one primitive.

    A holder's frame has the public operands, or for `Share` its secret part. The dealer's has none.
    """

    step: int
    group: int
    outputs: list[int]
    preprocessed: int | None = None
    """The id of what was dealt for it ahead of time. The dealer then takes no part."""
    openings: tuple[int, ...] = ()
    """For each operand of a product, the step that opens it, or 0. See Note [Cached openings]."""
    kept: tuple[Ref, ...] = ()
    """Public operands that the holders have already. See Note [Kept operands]."""


class KeepOperand(_Message, frozen=True):
    """Keep the frame's ring tensor, which is public."""

    id: int


class Deal(Run, frozen=True):
    """Only deal, for inputs of these shapes. The holders keep what is dealt, as the one output."""


class RevealTo(Run, frozen=True, tag="Disclose"):
    """A `Reveal` to a worker, which decodes the values and keeps them as the one output."""

    to: Recipient | None = None


class RunBatch(_Message, frozen=True):
    """Independent primitives, which share their rounds. Its step is the last of theirs."""

    runs: list[Run]


class Split(_Message, frozen=True):
    """The owner splits one of its plain tensors, and sends each holder its part."""

    owner: WorkerId
    source: int
    shape: Shape
    roles: Roles
    output: int


class Store(_Message, frozen=True):
    """Keep the frame's tensors."""

    ids: list[int]
    specs: list[Spec]


class Call(_Message, frozen=True):
    """Run an op on plain tensors."""

    template: bytes
    """An encoded `CallTemplate`."""
    inputs: list[int]
    numbers: list[Scalar]
    outputs: list[int]
    frees: list[int]
    seed: int | None


class SyncCall(_Message, frozen=True, tag="Ask"):
    """Run an op whose results the script cannot predict, and answer with `Results`."""

    template: bytes
    inputs: list[int]
    numbers: list[Scalar]
    seed: int | None


class AssignIds(_Message, frozen=True, tag="Keep"):
    """Store the tensors among the last `Results` under these ids."""

    ids: list[int]


class Program(_Record, frozen=True):
    """A plan's ops. The ids in it are its own, and name nothing on the worker."""

    inputs: list[int]
    rebased: int
    """How many of the first inputs were traced at offset 0. They may be given at any offset."""
    calls: list[Call]
    outputs: list[int]


class DefinePlan(_Message, frozen=True, tag="Define"):
    id: int
    program: Program


class RunPlan(_Message, frozen=True, tag="Play"):
    program: int
    inputs: list[int]
    outputs: list[int]
    frees: list[int]
    seed: int | None


class Fetch(_Message, frozen=True):
    """Ask for `Tensors`."""

    ids: list[int]


class Transfer(_Message, frozen=True):
    """The source sends `Tensors` to the destination, which keeps them."""

    source: WorkerId
    destination: WorkerId
    ids: list[int]
    new_ids: list[int]


class Confirm(_Message, frozen=True):
    """Ask for empty `Data` if these objects are there, and else for a `Failure`."""

    ids: list[int]


class Tag(_Message, frozen=True):
    id: int
    label: Metadata


class Search(_Message, frozen=True):
    """Ask for `SearchResults`."""

    tags: list[str]


class Free(_Message, frozen=True):
    ids: list[int]


class Clear(_Message, frozen=True):
    pass


class Count(_Message, frozen=True):
    """Ask for `Counters`. The answer also says that all earlier commands are done."""


class RpcRequest(_Message, frozen=True):
    """Work for one of a node's services, which knows how to read the body."""

    service: str
    body: bytes


class RpcReply(_Message, frozen=True):
    """What a service sends, to the coordinator or to the same service on another worker."""

    body: bytes


class Data(_Message, frozen=True):
    """Carries ring tensors."""


class Tensors(_Message, frozen=True):
    specs: list[Spec]


class Results(_Message, frozen=True):
    results: list[Item]


class SearchResults(_Message, frozen=True, tag="Found"):
    entries: list[SearchHit]


class Counters(_Message, frozen=True):
    traffic: Traffic
    """Since the last `Count`."""
    objects: int
    failure: str | None
    """See Note [Deferred errors]."""


class Failure(_Message, frozen=True):
    """Sent in place of whatever was due for this step."""

    reason: str


class Refusal(Failure, frozen=True):
    """A failure that an owner's policy calls for."""


class Goodbye(_Message, frozen=True):
    """The last frame on a link."""

    reason: str


class Rekey(_Message, frozen=True):
    """A part of the handshake for a link's next TLS session. See Note [Rekeying]."""

    handshake: bytes
    is_last: bool
    """All that its sender writes after it is in the new session."""


Query: TypeAlias = SyncCall | Fetch | Confirm | Search
Command: TypeAlias = (
    (Join | Run | Deal | RevealTo | RunBatch | KeepOperand | Split | RpcRequest)
    | (Store | Call | AssignIds | DefinePlan | RunPlan | Transfer | Tag | Query)
    | (Free | Clear | Count)
)
Message: TypeAlias = (
    Command
    | (Data | Tensors | Results | SearchResults | Counters | RpcReply)
    | (Failure | Refusal | Goodbye | Rekey)
)


def first_step(command: Command) -> int:
    return command.runs[0].step if isinstance(command, RunBatch) and command.runs else command.step


def recipient_of(reveal: Run) -> WorkerId:
    return reveal.to.id if isinstance(reveal, RevealTo) and reveal.to else COORDINATOR
