"""What each party sees. Every check is also run on a broken protocol, which it must catch."""

import collections
import contextlib
import functools
import itertools

import numpy as np
import pytest
import torch
from msgspec.structs import astuple, replace
from scipy import stats
from support import plain
from torch import nn

import hushtorch as sy
from hushtorch.protocols import FssCompare, Multiply, TreeCompare, WideMultiply
from hushtorch.protocols.dealing import Dealer, DealerSource, Derived, Mask
from hushtorch.protocols.holder import Holder
from hushtorch.protocols.openings import unopened
from hushtorch.protocols.sharing import Reveal, reconstruct
from hushtorch.ring import prg
from hushtorch.ring.bilinear import Elementwise
from hushtorch.runtime.coordinator.network import next_number
from hushtorch.runtime.op import Op
from hushtorch.runtime.party.node import Node
from hushtorch.runtime.party.runner import Runner
from hushtorch.runtime.transport.messages import RpcReply, Run, RunBatch
from hushtorch.runtime.virtual import MemoryTransport, virtual_network
from hushtorch.tensors.functions import noise

FALSE_ALARM = 1e-9
DEALER = "provider"
BY_DEALER = {"crypto_provider": DEALER}


class Wiretap:
    def __init__(self):
        self.commands = collections.defaultdict(list)
        self.received = collections.defaultdict(list)
        self.opened = []
        """Each value that the holders open, and whether they opened it by XOR."""

    def view(self, party):
        """All that a holder is sent, and all that it can work out by opening."""
        return self.received[party] + [value for value, _ in self.opened]


def noting_dropped_bits(primitive, holder, inputs, online=WideMultiply.online):
    """Its last opening starts with the bits that it drops, which are fewer than a word."""
    rounds = online(primitive, holder, inputs)
    is_open = holder.operands and not primitive.public_operands and not unopened(holder.operands)
    opening = next(rounds)
    if not is_open:
        opening = rounds.send((yield opening))
    assert not (opening.shares[0] >> primitive.bits).any()
    opening.shares[0].bits = primitive.bits
    try:
        rounds.send((yield opening))
    except StopIteration as finished:
        return finished.value


def as_words(tensor, share=None):
    """A copy, with noise above the bits that are sent."""
    bits = getattr(tensor if share is None else share, "bits", 64)
    if bits == 64:
        return tensor.clone()
    return tensor + (prg.PRG(prg.new_key()).draw(tensor.shape) << bits)


@contextlib.contextmanager
def wiretap():
    tap, send, execute, open_ = Wiretap(), MemoryTransport.send, Node.execute, Runner._open

    def tapped_send(transport, peer, frame):
        tap.received[peer] += map(as_words, frame.tensors)
        return send(transport, peer, frame)

    def tapped_execute(node, command, public):
        tap.received[node.id] += [tensor.clone() for tensor in public]
        if isinstance(command, Run | RunBatch):
            tap.commands[node.id] += getattr(command, "runs", [command])
        return execute(node, command, public)

    def tapped_open(runner, opening, peers, step):
        values = yield from open_(runner, opening, peers, step)
        if runner._id == "holder0" and any(opening.is_sent(i, 0) for i in range(1, len(peers))):
            parts = zip(values, opening.shares, opening.xors, strict=True)
            tap.opened += [(as_words(value, share), xor) for value, share, xor in parts]
        return values

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MemoryTransport, "send", tapped_send)
        patch.setattr(Node, "execute", tapped_execute)
        patch.setattr(Runner, "_open", tapped_open)
        patch.setattr(WideMultiply, "online", noting_dropped_bits)
        yield tap


def training_step(secret, holders=2, protocol="tree", dealt_ahead=False, batch=64):
    """Taps one step that uses every protocol, with every input and weight made from `secret`."""
    workers = [sy.VirtualWorker(id=f"holder{i}") for i in range(holders)]
    dealer = sy.VirtualWorker(id=DEALER)
    torch.zeros(1).share(*workers, crypto_provider=dealer)  # The keys are agreed here.
    sy.synchronize()  # Or work that an earlier test left pending would be tapped.
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten())
    model.append(nn.Linear(36, 10))
    for parameter in model.parameters():
        nn.init.constant_(parameter, secret / 8)
    images, labels = torch.full((batch, 1, 8, 8), secret), torch.full((batch,), abs(int(secret)))
    with wiretap() as tap:
        model, images, labels = (
            each.share(*workers, crypto_provider=dealer, protocol=protocol)
            for each in (model, images, labels)
        )

        def step():
            nn.functional.cross_entropy(model(images), labels).backward()
            torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01).step()

        sy.preprocess(step, times=2 * dealt_ahead)
        for _ in range(1 + dealt_ahead):
            step()
    return tap


def byte_counts(tensor):
    """[8, 256]: a histogram for each byte of a word, so that one biased place stands out."""
    places = tensor.numpy().reshape(-1, 1).view(np.uint8).T
    return np.stack([np.bincount(place, minlength=256) for place in places])


def are_distinguishable(first, second):
    """Whether two views differ in their shapes, or in the distribution of any one message."""
    if [each.shape for each in first] != [each.shape for each in second]:
        return True
    p_values = []
    for ours, theirs in zip(first, second, strict=True):
        for table in zip(byte_counts(ours), byte_counts(theirs), strict=True):
            table = np.array(table)
            if ours.numel() < 2000:  # Too few for 256 bins.
                table = table.reshape(2, 2, -1).sum(-1)
            if ours.numel() >= 30:
                p_values.append(stats.chi2_contingency(table[:, table.any(0)]).pvalue)
    return min(p_values) < FALSE_ALARM / len(p_values)


def looks_uniform(view):
    def p_value(counts):
        return stats.chisquare(counts.ravel()).pvalue

    large = [byte_counts(each) for each in view if each.numel() >= 2000]
    p_values = [p_value(each) for each in [*large, sum(map(byte_counts, view))]]
    return min(p_values) > FALSE_ALARM / len(p_values)


def has_reused_mask(tap):
    """Two openings under one mask differ by their secrets alone, so their top bits agree."""
    tops = np.concatenate([value.numpy().ravel() for value, _ in tap.opened]) >> 30
    by_chance = len(tops) ** 2 / 2 / 2**34
    return len(tops) - len(np.unique(tops)) > stats.poisson.isf(FALSE_ALARM, by_chance)


@pytest.mark.parametrize(
    ("holders", "options"),
    [
        (2, {}),
        pytest.param(3, {}, marks=pytest.mark.slow),
        pytest.param(2, {"dealt_ahead": True, "batch": 16}, marks=pytest.mark.slow),
        pytest.param(2, {"protocol": "fss", "batch": 16}, marks=pytest.mark.slow),
    ],
)
def test_a_holder_sees_the_same_for_two_secrets(holders, options):
    zeros, others = (training_step(secret, holders, **options) for secret in (0.0, -3.0))
    for holder in (f"holder{i}" for i in range(holders)):
        assert not are_distinguishable(zeros.view(holder), others.view(holder))
        assert public_part(zeros.commands[holder]) == public_part(others.commands[holder])
    assert looks_uniform([value for value, _ in zeros.opened])
    assert not has_reused_mask(zeros)


def public_part(commands):
    """Commands without their serial numbers."""
    return [(c.name, c.primitive, [astuple(r)[1:] for r in c.inputs]) for c in commands]


@pytest.mark.parametrize("options", [{}, {"protocol": "fss", "dealt_ahead": True, "batch": 2}])
def test_the_dealer_is_sent_the_same_commands_and_no_values(options):
    zeros, others = training_step(0.0, **options), training_step(-3.0, **options)
    assert zeros.received[DEALER] == others.received[DEALER] == []
    assert len(zeros.commands[DEALER]) > 20
    assert public_part(zeros.commands[DEALER]) == public_part(others.commands[DEALER])
    assert sy.VirtualWorker(id=DEALER)._objects == {}


def test_nothing_reaches_the_coordinator_without_a_reveal():
    tap = training_step(1.0)
    assert tap.received["me"] == []
    assert not any(isinstance(each.primitive, Reveal) for each in tap.commands["holder0"])


def test_torchs_seed_does_not_repeat_a_run():
    first, second = training_step(1.0), training_step(1.0)
    for (ours, _), (theirs, _) in zip(first.opened, second.opened, strict=True):
        assert not (ours == theirs).any()
    for holder in "holder0", "holder1":  # The first thing that each is sent is its share.
        assert not (first.received[holder][0] == second.received[holder][0]).any()


def test_protocols_leave_torchs_generator_alone(share):
    before = torch.get_rng_state()
    x = share(torch.ones(5))
    plain((x * x).relu().refresh())
    assert torch.equal(torch.get_rng_state(), before)


def drawing(secret, holders):
    workers = [sy.VirtualWorker(id=f"holder{i}") for i in range(holders)]
    x = torch.full((3000,), secret).share(*workers, **BY_DEALER)
    sy.synchronize()
    with wiretap() as tap:
        torch.rand_like(x), torch.bernoulli(x), torch.bernoulli(x, 0.1), torch.randn_like(x)
        noise.gaussian(x._read(), x.shape, 1e6)
        sy.synchronize()
    return tap


@pytest.mark.parametrize("holders", [2, 3])
def test_no_party_sees_anything_of_a_draw(holders):
    zeros, ones = drawing(0.0, holders), drawing(1.0, holders)
    assert zeros.received[DEALER] == zeros.received["me"] == []
    for holder in (f"holder{i}" for i in range(holders)):
        assert not are_distinguishable(zeros.view(holder), ones.view(holder))
        assert looks_uniform(zeros.view(holder))
    assert not has_reused_mask(zeros)


def test_weak_masks_are_caught(monkeypatch):
    draw = prg.PRG.draw
    monkeypatch.setattr(prg.PRG, "draw", lambda generator, shape: draw(generator, shape) >> 40)
    zeros, others = training_step(0.0), training_step(-3.0)
    assert are_distinguishable(zeros.view("holder0"), others.view("holder0"))
    assert not looks_uniform([value for value, _ in zeros.opened])


def test_a_deliberately_reused_mask_is_caught(monkeypatch):
    def advance_to(generator, step):
        generator._step, generator._is_at_step = 0, False

    monkeypatch.setattr(prg.PRG, "advance_to", advance_to)
    assert has_reused_mask(training_step(1.0))


def test_one_mask_for_both_operands_of_a_product_is_caught(monkeypatch, share):
    def remembering(mask):
        def same_again(party, *args):
            if not hasattr(party, "first"):
                party.first = mask(party, *args)
            return party.first.clone()

        return same_again

    x, y = share(torch.arange(1000)), share(torch.ones(1000, dtype=torch.int64))
    monkeypatch.setattr(DealerSource, "mask", remembering(DealerSource.mask))
    monkeypatch.setattr(Dealer, "mask", remembering(Dealer.mask))
    with wiretap() as tap:
        x * y
    assert has_reused_mask(tap)


@pytest.mark.parametrize(
    "primitive", [TreeCompare("less"), FssCompare("less"), Multiply(Elementwise())], ids=repr
)
def test_a_public_operand_cannot_stretch_a_mask_over_later_correlations(share, primitive):
    x = share(torch.ones(1))
    value = x._read()
    with wiretap() as tap:
        op = Op("op", primitive, [value.buffer.handle.ref(value.layout)])
        (result,) = x._backend.group.run(op, [torch.zeros(241, dtype=torch.int64)])
    assert not tap.opened
    with pytest.raises(sy.WorkerError, match="no public operands"):
        x._backend.group.confirm(result)


def test_a_mask_covers_only_as_much_as_was_dealt():
    source = DealerSource(prg.PRG(prg.new_key()), None, 0, 2)
    holder = Holder(source, iter([Mask((1,)), Derived((1,))]), 0, [])
    with pytest.raises(ValueError, match="does not fit"):
        holder.masked(torch.zeros(2, dtype=torch.int64))
    with pytest.raises(ValueError, match="does not fit"):
        holder.add_to(Derived, torch.zeros(2, dtype=torch.int64))


def test_workers_refuse_to_run_a_step_twice(share):
    x = share(torch.ones(4))
    with wiretap() as tap:
        kept = x.relu()
    command = tap.commands["holder0"][-1]
    with wiretap() as tap:
        virtual_network.deliver(command, dict.fromkeys([DEALER, "holder0", "holder1"], ()))
    assert not any(tap.received.values())
    with pytest.raises(sy.WorkerError, match="refusing to reuse the masks"):
        plain(kept)
    assert torch.equal(plain(x.relu()), torch.ones(4))


def test_workers_refuse_to_use_what_was_dealt_ahead_twice(share):
    x = share(torch.ones(4))
    sy.preprocess(x.relu)
    with wiretap() as tap:
        x.relu()
    command = replace(tap.commands["holder0"][-1], step=next_number())
    assert command.preprocessed
    with wiretap() as tap:
        virtual_network.deliver(command, dict.fromkeys(["holder0", "holder1"], ()))
    assert not tap.opened


def test_what_was_dealt_ahead_serves_no_other_group(share):
    """Its masks are known to the first group's dealer, who may hold shares in another."""
    x, other = share(torch.ones(4)), torch.ones(4).share("holder0", "holder1")
    sy.preprocess(x.relu)
    (((_, *work), ids),) = virtual_network.dealt_ahead.items()
    virtual_network.dealt_ahead = {(other._backend.group.roles, *work): ids}
    with pytest.raises(sy.WorkerError, match="no unused preprocessing"):
        plain(other.relu())


def test_a_revealed_comparison_shows_its_bit_and_no_more():
    """Even to a script that dealt the keys, and so knows each holder's share for any opening."""
    holders = [sy.VirtualWorker(id=f"holder{i}") for i in range(2)]
    x = torch.ones(4000).share(*holders, protocol="fss")
    with wiretap() as tap:
        assert (x > 0).get().all()
    first, second = tap.received["me"]
    assert ((first + second) == -(2**63)).all()
    assert looks_uniform([first])


def dealing_coordinators_guess(secret):
    """Tries to get x out of the revealed shares of x * 0, knowing all that the dealer knows.

    That includes the second holder's shares x1 and y1, as it would after an op that it dealt for.
    That holder's share is then c + x1*f + e*y1, of which only e = x + a is unknown to it.
    """
    holders = [sy.VirtualWorker(id=f"holder{i}") for i in range(2)]
    x, zero = secret.share(*holders), torch.zeros_like(secret, dtype=torch.bool).share(*holders)
    x1, y1 = [*holders[1]._objects.values()][-2:]
    drawn, draw = collections.defaultdict(list), prg.PRG.draw

    def recorded(generator, shape):
        drawn[generator].append(draw(generator, shape))
        return drawn[generator][-1].clone()

    with wiretap() as tap, pytest.MonkeyPatch.context() as patch:
        patch.setattr(prg.PRG, "draw", recorded)
        assert not (x * zero).get().any()
    (a0, b0, _), (a1, b1) = itertools.islice(drawn.values(), 2)
    c1, share1 = tap.received["holder1"][0], tap.received["me"][-1]
    e_times_y1 = share1 - c1 - x1 * (b0 + b1)
    guesses = [
        (product * pow(y, -1, 2**64) - a) % 2**64 if y % 2 else None
        for product, y, a in zip(*(t.tolist() for t in (e_times_y1, y1, a0 + a1)), strict=True)
    ]
    return guesses, tap.received["me"][0]


def test_a_coordinator_that_deals_learns_only_the_value(monkeypatch):
    secret = torch.randint(1, 1000, (4000,))

    def recovered(guesses):
        return sum(guess == value for guess, value in zip(guesses, secret.tolist(), strict=True))

    guesses, revealed_share = dealing_coordinators_guess(secret)
    assert recovered(guesses) == 0
    assert looks_uniform([revealed_share])

    monkeypatch.setattr(Holder, "zero", lambda holder, shape: torch.zeros(shape, dtype=torch.int64))
    assert recovered(dealing_coordinators_guess(secret)[0]) > 1500


def test_pairwise_keys_go_straight_from_holder_to_holder(monkeypatch):
    routes, send = [], MemoryTransport.send

    def tapped_send(transport, peer, frame):
        assert isinstance(frame.message, RpcReply) and len(frame.tensors) == 1
        routes.append((transport.owner, peer, tuple(frame.tensors[0].tolist())))
        return send(transport, peer, frame)

    monkeypatch.setattr(MemoryTransport, "send", tapped_send)
    torch.ones(1).share(*(sy.VirtualWorker(id=f"new{i}") for i in range(3)))
    parties = ["me", "new0", "new1", "new2"]
    assert sorted(route[:2] for route in routes) == list(itertools.combinations(parties, 2))
    assert len({key for *_, key in routes}) == len(routes)


def test_any_holders_but_one_have_uniform_shares():
    holders = [sy.VirtualWorker(id=f"holder{i}").clear_objects() for i in range(3)]
    x = torch.zeros(5000).share(*holders)
    shares = [next(iter(holder._objects.values())) for holder in holders]
    assert not sum(shares).any()
    assert looks_uniform(shares + [a + b for a, b in itertools.combinations(shares, 2)])

    x.refresh()
    fresh = [next(iter(holder._objects.values())) for holder in holders]
    assert not sum(fresh).any()
    assert looks_uniform([new - old for new, old in zip(fresh, shares, strict=True)])


def test_weights_loaded_into_a_shared_model_are_shared(share):
    model, weights = share(nn.Linear(100, 50)), nn.Linear(100, 50).state_dict()
    x = share(torch.ones(50, 100))
    with wiretap() as tap:
        model.load_state_dict(weights)
        model(x)
    assert looks_uniform(tap.view("holder0"))
    assert looks_uniform(tap.view("holder1"))


def unmasked_by_coalitions(holders):
    """Each opening, less the masks that all the holders but one have drawn for it."""
    drawn, open_, openings = [], Runner._open, []
    masks_by_step = collections.defaultdict(dict)

    def recorded(source, shape, mask=DealerSource.mask):
        drawn.append(mask(source, shape))
        return drawn[-1].clone()

    def tapped_open(runner, opening, peers, step):
        # A wide product's dropped bits have no mask of their own. Another test has them.
        masked = [each for each in opening.shares if not hasattr(each, "bits")]
        in_ring = len(masked) - opening.in_field
        masks_by_step[step][runner._id] = drawn[len(drawn) - in_ring :]
        values = yield from open_(runner, opening, peers, step)
        if runner._id == "holder0":
            masks = masks_by_step[step].values()
            for place, value in enumerate(values[len(values) - len(masked) :][:in_ring]):
                own = [each[place].view(value.shape) for each in masks]
                openings.append((value.clone(), opening.xors[place], own))
        return values

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DealerSource, "mask", recorded)
        patch.setattr(Runner, "_open", tapped_open)
        training_step(0.0, holders)
    for left_out in range(holders):
        view = []
        for value, xor, masks in openings:
            known = functools.reduce(
                torch.bitwise_xor if xor else torch.add, masks[:left_out] + masks[left_out + 1 :]
            )
            view += [value ^ known] if xor else [value - known, value + known]
        yield view


@pytest.mark.parametrize("holders", [2, 3])
def test_openings_stay_uniform_to_all_the_holders_but_one(holders):
    assert all(map(looks_uniform, unmasked_by_coalitions(holders)))


def test_masks_that_one_holder_knows_are_caught(monkeypatch):
    mask = DealerSource.mask
    monkeypatch.setattr(
        DealerSource, "mask", lambda source, shape: mask(source, shape) * (not source.index)
    )
    monkeypatch.setattr("hushtorch.runtime.coordinator.group.Group.peek", lambda group, ref: None)
    _, seen_by_the_first = unmasked_by_coalitions(2)
    assert not looks_uniform(seen_by_the_first)


@pytest.mark.parametrize(
    "bring_in",
    [
        lambda blank, data: blank.add_(data),
        lambda blank, data: (blank + 1) * data,
        lambda blank, data: blank.scatter_(1, data.argmax(1, keepdim=True), 1.0),
        lambda blank, data: torch.cat([blank[:10], data[10:]]),
        lambda blank, data: blank.fill_(data[0, 0].item()).share(*blank.holders, **BY_DEALER),
        lambda blank, data: blank.refresh().index_put_([torch.tensor(0)], data[0, 0]),
    ],
)
def test_data_that_enters_through_a_constant_is_shared(share, bring_in):
    def tapped(data):
        x = share(torch.ones(60, 60))
        with wiretap() as tap:
            result = bring_in(torch.zeros_like(x), data) @ x
        assert plain(result).any()
        return tap

    first, second = tapped(torch.randn(60, 60)), tapped(torch.randn(60, 60) + 5)
    assert public_part(first.commands["holder0"]) == public_part(second.commands["holder0"])
    assert looks_uniform([each for each in first.view("holder0") if each.numel() > 60])


def test_sharing_does_not_tell_what_the_owner_divided_by(share):
    def commands(spread):
        x = share(torch.ones(3).fix_precision() / spread)
        with wiretap() as tap:
            x * x
        return public_part(tap.commands[DEALER])

    assert commands(3) == commands(3000)


def reusing(secret):
    """Taps served weights, a backward pass, and a gradient that is rounded with its rate."""
    workers = [sy.VirtualWorker(id=f"holder{i}") for i in range(2)]
    dealer = sy.VirtualWorker(id=DEALER)
    model = nn.Linear(60, 60, bias=False)
    nn.init.constant_(model.weight, secret / 8)
    model, *rows = (
        each.share(*workers, crypto_provider=dealer)
        for each in (model, *torch.full((3, 8, 60), secret))
    )
    with wiretap() as tap:
        for x in [*rows, rows[0]]:
            loss = model(x).square().mean()
            if x is rows[2]:
                loss.backward()
                torch.optim.SGD(model.parameters(), lr=1e-3).step()
    return tap


def test_reused_openings_show_nothing():
    zeros, others = reusing(0.0), reusing(-3.0)
    commands = zeros.commands["holder0"]
    assert sum(0 < step < each.step for each in commands for step in each.openings) >= 3
    for holder in "holder0", "holder1":
        assert not are_distinguishable(zeros.view(holder), others.view(holder))
        assert looks_uniform(zeros.view(holder))
    assert not has_reused_mask(zeros)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_what_is_dealt_from_a_kept_mask_is_fresh_each_time(share, dtype):
    x = share(torch.ones(5000, dtype=dtype))
    x * x
    taps = []
    for _ in range(2):
        with wiretap() as tap:
            x * x
        taps.append(tap.received["holder0"] + tap.received["holder1"])
    assert taps[0] and looks_uniform([a - b for a, b in zip(*taps, strict=True)])


def test_a_mask_that_outlived_its_value_would_be_caught(monkeypatch):
    first_masks, mask = {}, DealerSource.mask

    def kept(holder, shape):
        fresh = mask(holder, shape)
        is_weights = tuple(shape) == (3600,)
        return first_masks.setdefault(holder.index, fresh).clone() if is_weights else fresh

    monkeypatch.setattr(DealerSource, "mask", kept)
    monkeypatch.setattr("hushtorch.runtime.coordinator.group.Group.peek", lambda group, ref: None)
    assert has_reused_mask(reusing(0.0))


def rounded_together(share, monkeypatch):
    xs = [share(torch.zeros(3000)) for _ in range(3)]
    with wiretap() as tap, sy.traffic() as sent, monkeypatch.context() as patch:
        patch.setattr("hushtorch.runtime.coordinator.group.Group.peek", lambda group, ref: None)
        patch.setattr(virtual_network.scheduler, "is_on", True)
        results = [(x * x).relu() for x in xs]
        sy.synchronize()
    assert sent.rounds == 8
    return tap, results


def test_primitives_that_share_rounds_share_no_masks(share, monkeypatch):
    tap, results = rounded_together(share, monkeypatch)
    assert not any(plain(each).any() for each in results)
    assert looks_uniform(tap.view("holder0")) and not has_reused_mask(tap)

    key = prg.new_key()
    monkeypatch.setattr(prg.PRG, "fork_for", lambda generator, purpose: prg.PRG(key))
    assert has_reused_mask(rounded_together(share, monkeypatch)[0])


def checked_ops(secret):
    """Taps each checked form. With a large secret, all of them overflow."""
    holders = [sy.VirtualWorker(id=f"holder{i}") for i in range(3)]
    x, y = (torch.full((50, 50), secret).share(*holders, **BY_DEALER) for _ in range(2))
    public = torch.arange(2500.0).view(50, 50) + 0.5
    with wiretap() as tap:
        for result in x * y, x * public, x @ y, x @ public, x.sum(0), x + y + x + y, x.long() * 9:
            result.relu().log1p()
    return tap


@pytest.mark.slow
def test_an_overflow_looks_like_any_other_value_to_every_party(monkeypatch):
    monkeypatch.setattr("hushtorch.runtime.coordinator.group.Group.peek", lambda group, ref: None)
    zeros, large = checked_ops(0.0), checked_ops(4e12)
    assert zeros.received[DEALER] == large.received[DEALER] == large.received["me"] == []
    for party in "holder0", "holder1", "holder2", DEALER:
        assert public_part(zeros.commands[party]) == public_part(large.commands[party])
        assert not are_distinguishable(zeros.view(party), large.view(party))
    assert looks_uniform([value for value, _ in large.opened]) and not has_reused_mask(large)


def test_a_revealed_alarm_is_zero_or_uniform(share, monkeypatch):
    """Unblinded, it would be the same each time, and would tell by how much a result wrapped."""
    monkeypatch.setattr("hushtorch.runtime.coordinator.group.Group.peek", lambda group, ref: None)
    x = share(torch.tensor([2**32]))
    fits, wraps, alarms = x * 4, x * x, []
    for _ in range(200):
        with wiretap() as tap, pytest.raises(sy.RangeError):
            wraps.decrypt()
        alarms.append(reconstruct([tap.received["me"][:2], tap.received["me"][2:]])[1])
    assert not any(each.is_warning for each in alarms)
    errors = np.array([each[:2] for each in alarms], np.int32)
    assert len(np.unique(errors)) > 390
    assert stats.chisquare(np.bincount(errors.view(np.uint8).ravel() // 16)).pvalue > FALSE_ALARM
    with wiretap() as tap:
        fits.decrypt()
    first, second = tap.received["me"][:2], tap.received["me"][2:]
    assert first[1].all() and reconstruct([first, second])[1] == (0, 0, 0, 0)


def test_holders_refuse_to_reveal_an_alarm_that_is_not_blinded(share, monkeypatch):
    monkeypatch.setattr("hushtorch.tensors.values.checks.blinded", lambda value: value)
    x = share(torch.ones(2, 2))
    with pytest.raises(sy.PrivacyError, match="must be blinded"):
        (x @ x).decrypt()
