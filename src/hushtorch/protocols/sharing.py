"""Making shares, refreshing them and revealing them.

Source  additive sharing, with all shares but one expanded from a seed, and the pseudorandom
        sharing of Cramer, Damgard and Ishai (2005), here in its simplest form: each pair of
        holders has a key, whose output one adds and the other subtracts, for shares of zero.
Opens   nothing among the holders.
Rounds  none.
Bytes   `Share`: 8 an element to the first holder, and a key to each other one. `Refresh`: none.
        `Reveal`: 8 an element from each holder to the recipient.
Range   any ring element.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from hushtorch.errors import PrivacyError
from hushtorch.protocols.alarm import Alarm, BlindedAlarm, alarm_of
from hushtorch.protocols.holder import Holder, Rounds
from hushtorch.protocols.primitive import Primitive
from hushtorch.protocols.registry import register
from hushtorch.ring import field
from hushtorch.ring.prg import PRG, new_key
from hushtorch.ring.words import Shape


def split(values: Tensor, holders: int) -> list[Tensor]:
    """The owner's half of `Share`: a tensor for the first holder, and a key for each other."""
    keys = [new_key() for _ in range(holders - 1)]
    remainder = values.clone(memory_format=torch.contiguous_format)
    for key in keys:
        remainder -= PRG(key).draw(values.shape)
    return [remainder, *keys]


def expand(part: Tensor, shape: Shape, is_first: bool) -> Tensor:
    """A holder's share, from what `split` made for it."""
    return part.view(shape) if is_first else PRG(part).draw(shape)


class _FromSeeds(Primitive, frozen=True):
    citation = (
        "Cramer, Damgard and Ishai, Share Conversion, Pseudorandom Secret-Sharing and "
        "Applications to Secure Computation, TCC 2005"
    )
    needs_dealer = False
    runs_on_cpu = True


@register
class Share(_FromSeeds, frozen=True, tag="Share"):
    """A holder's half of sharing. Its one input is its part from `split`."""

    shape: Shape

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        yield from ()
        (part,) = inputs
        return [expand(part, self.shape, holder.is_first)]


@register
class Refresh(_FromSeeds, frozen=True, tag="Refresh"):
    """New shares of the same value, independent of the old ones."""

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        yield from ()
        (share,) = inputs
        return [holder.zero(share.shape).add_(share)]

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [inputs[0].contiguous()]

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return bounds[0]


@register
class Reveal(Refresh, frozen=True, tag="Reveal"):
    """A refresh whose shares go to the recipient: the only shares that ever leave a holder.

    The value's alarm, if it has one, is refreshed too, and goes with them.
    Unrefreshed, a product's shares would give its inputs away to whoever knows the dealer's masks.
    """

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        shares = yield from super().online(holder, inputs)
        if not all(isinstance(each, BlindedAlarm) for each in holder.alarms):
            raise PrivacyError("an alarm must be blinded before it is revealed")
        holder.alarms[:] = [
            each.plus(holder.zero_in_field((len(each),)).tolist()) for each in holder.alarms
        ]
        return shares


def to_send(share: Tensor) -> list[Tensor]:
    """What `Reveal` gave, for the recipient: the share, and that of its alarm if it has one."""
    alarm = alarm_of(share)
    return [share, field.pack(field.of(alarm))] if alarm else [share]


def shapes_sent(shape: Shape, has_alarm: bool) -> list[Shape]:
    return [shape, (field.packed_size(len(Alarm._fields)),)] if has_alarm else [shape]


def reconstruct(sent: Sequence[Sequence[Tensor]]) -> tuple[Tensor, Alarm]:
    """The value and its alarm, from what each holder sent. It overwrites the first one's share."""
    shares, *alarms = zip(*sent, strict=True)
    parts = (field.unpack(each, (len(Alarm._fields),)).tolist() for row in alarms for each in row)
    return functools.reduce(Tensor.add_, shares), functools.reduce(Alarm.plus, parts, Alarm())
