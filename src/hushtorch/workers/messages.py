"""All that parties say to each other. A frame is one message and some ring tensors."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import msgspec
from torch import Tensor

from hushtorch.protocols import Operation
from hushtorch.ring.words import Shape

WorkerId: TypeAlias = str | int
COORDINATOR = "me"

HEADER_LENGTH = struct.Struct("<I")
MAX_HEADER_BYTES = 1 << 26
MAX_PAYLOAD_BYTES = 1 << 35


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
    """Among holders, both ways."""
    dealer_bytes: int = 0
    """From the dealer, also when the script deals."""
    coordinator_bytes: int = 0
    """Commands, inputs and revealed shares: to and from the script."""

    def add(self, other: "Traffic") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class _Message(_Record, frozen=True, tag=True):
    step: int
    """The coordinator numbers its commands, and all that is sent for one carries its number."""


class Join(_Message, frozen=True):
    """Form a group, and agree on its keys. The group is then known by this step's number."""

    roles: Roles


class Run(_Message, frozen=True):
    """Run one primitive. A holder's frame carries the public inputs, and the dealer's none."""

    group: int
    op_name: str
    operation: Operation
    inputs: list[Ref]
    outputs: list[int]


class Free(_Message, frozen=True):
    ids: list[int]


class Clear(_Message, frozen=True):
    pass


class Count(_Message, frozen=True):
    """Ask for `Counted`. The answer also says that all earlier commands are done."""


class Data(_Message, frozen=True):
    pass


class Counted(_Message, frozen=True):
    traffic: Traffic
    """Since the last `Count`."""
    objects: int


class Failure(_Message, frozen=True):
    """Sent in place of whatever was due for this step."""

    reason: str


Command: TypeAlias = Join | Run | Free | Clear | Count
Message: TypeAlias = Command | Data | Counted | Failure

_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(tuple[Message, list[Shape]])


class Frame(NamedTuple):
    message: Message
    tensors: Sequence[Tensor] = ()

    def header(self) -> bytes:
        return _encoder.encode((self.message, [tuple(tensor.shape) for tensor in self.tensors]))

    def payload_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


def parse_header(header: bytes | bytearray) -> tuple[Message, list[Shape]]:
    """The message and its tensors' shapes. Raises ValueError on anything malformed."""
    try:
        message, shapes = _decoder.decode(header)
    except msgspec.DecodeError as error:
        raise ValueError(f"malformed frame: {error}") from None
    if any(length < 0 for shape in shapes for length in shape):
        raise ValueError("malformed frame: a negative length")
    if 8 * sum(math.prod(length or 1 for length in shape) for shape in shapes) > MAX_PAYLOAD_BYTES:
        raise ValueError(f"a frame is larger than the limit of {MAX_PAYLOAD_BYTES >> 30} GiB")
    return message, shapes
