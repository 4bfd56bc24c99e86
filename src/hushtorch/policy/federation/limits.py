"""An owner's limits on its reports: `min_rows`, `owners` and `at_least`, and a privacy budget.

Note [Groups of rows]
With `min_rows`, it is not enough that each batch is that large. Two batches may differ by a row,
and many sums over random batches can be solved for their rows. So the owner divides its rows, once
and in secret, into groups of at least `min_rows`, and every batch is made of whole groups. Their
order comes from the owner's key and the weights. The coordinator's seed has no part in it, so it
cannot reshuffle one owner's batches while another's one batch stays the same.

None of this stops weights that were chosen to respond to one row. Only noise does.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from hushtorch.accounting import GaussianMechanism
from hushtorch.data.token_labels import IGNORED
from hushtorch.errors import DataError, PrivacyError
from hushtorch.federated.remote import wire
from hushtorch.federated.remote.run_setup import digest_of
from hushtorch.policy.datasets import GuardedDataset, SplitName
from hushtorch.policy.federation.differences import DifferenceLedger
from hushtorch.policy.federation.samples import count_of
from hushtorch.policy.lazy_rows import HostedPair, in_chunks
from hushtorch.wording import counted

_ROW_SELECTORS = ("ignore_index", "reduction", "reduce", "size_average")
"""Settings of torch's losses that leave rows out, or that weigh a short last batch differently."""
_LEAST_NOISE = 0.5
"""In clips. With much less, a row's clipped gradient stands out of a step's noise."""


class ReportLimits:
    """Those of one data set, for one session. Open data has none but its budget."""

    def __init__(self, data: GuardedDataset, ledger: DifferenceLedger) -> None:
        self.data, self._ledger, rules = data, ledger, data.rules
        self.is_strict = rules.limits_rows
        self.min_rows = (rules.min_rows or 1) if self.is_strict else 1
        self.budget = rules.privacy if rules.policy != "open" else None
        self.quorum = None
        if rules.policy == "aggregate" or (self.is_strict and (rules.owners or rules.at_least)):
            self.quorum = wire.OwnerQuorum((*rules.owners,), rules.at_least or 2)
        self._rows: dict[SplitName, int] = {}
        self._hashes: dict[SplitName, Tensor] = {}
        self._recorded: set[SplitName] = set()

    def rows(self, split: SplitName) -> int:
        """The public number of rows. It includes those that have no label."""
        if split not in self._rows:
            self._rows[split] = self._count(split)
        return self._rows[split]

    def _count(self, split: SplitName) -> int:
        if items := self.data.items(split):
            return len(items)
        listing = self.data.listing()
        if (samples := self.data.samples(split)) is None:
            return 0
        may_have_gaps = listing.has_own_schema or listing.key or not listing.classes
        return len(self.data.table(split) if listing.schema and may_have_gaps else samples[0])

    def is_charged(self, job: wire.Job) -> bool:
        """Whether the budget covers the job. Its noise then protects a row better than groups."""
        return bool(self.budget) and wire.is_private(job)

    def require_allowed(self, job: wire.Job, is_summed: bool = True) -> None:
        """It depends only on the job and on public numbers, so its errors may leave."""
        owner, name, least = self.data.owner, self.data.name, self.min_rows
        if self.quorum and self.data.rules.policy == "ask" and not is_summed:
            raise PrivacyError(
                f"{owner!r} releases {name!r} only in a secure sum over at least "
                f"{self.quorum.at_least} owners: pass secure= (--secure on the command)"
            )
        options = job.options if isinstance(job, wire.TrainJob | wire.EvaluateJob) else None
        if options and options.sends_outputs and self.data.rules.policy != "open":
            raise PrivacyError(f"{name!r} is not open, so each row's output cannot leave {owner!r}")
        if not self.is_strict:
            return
        limit = f"nothing of {name!r} leaves {owner!r} that rests on fewer than {least} rows"
        if self.rows(split_of(job)) < least:
            raise PrivacyError(f"{limit} (`min_rows`), and its {split_of(job)} set has fewer")
        if items := self.data.items(split_of(job)):
            items.survey  # noqa: B018  # It refuses items that cannot be hashed, and says why.
        if not isinstance(job, wire.TrainJob | wire.EvaluateJob) or self.is_charged(job):
            return
        setup, rows = job.setup, max(1, self.rows("train"))
        if given := [each for each in _ROW_SELECTORS if each in setup.loss.settings]:
            raise PrivacyError(
                f"{limit} (`min_rows`), as the loss's {given[0]} could: leave it out"
            )
        if setup.privacy and isinstance(job, wire.EvaluateJob):  # It trains nothing.
            return
        if setup.minibatch and setup.minibatch * rows < least:
            enough = min(1, np.ceil(1e4 * least / rows) / 1e4)
            raise PrivacyError(f"{limit} (`min_rows`): raise minibatch to {enough:g} or more")
        if not setup.minibatch and (setup.batch_size or least) < least:
            raise PrivacyError(f"{limit} (`min_rows`): raise the batch size to {least} or more")

    def require_noise(self, cost: GaussianMechanism) -> None:
        """DP-SGD samples rows and not groups, so with no budget only its noise hides one."""
        is_sampled = self.min_rows > 1 and cost.sampling_rate < 1
        if is_sampled and not self.budget and cost.noise_multiplier < _LEAST_NOISE:
            raise PrivacyError(
                f"{self.data.owner!r} has `min_rows` and no privacy budget for {self.data.name!r}, "
                f"so a run that samples single rows needs a noise multiplier of {_LEAST_NOISE} or "
                f"more, and this has {cost.noise_multiplier:.2g}: lower epsilon, or use "
                "batch_size=None"
            )

    def require_samples(self, job: wire.Job) -> None:
        """It reads the labels, so its errors are as private as a result."""
        if not self.is_strict or wire.is_private(job):
            return
        split = split_of(job)
        if (count := min(count_of(self.data, split), count_of(self.data, "train"))) < self.min_rows:
            raise DataError(f"only {count} rows have a label, and `min_rows` is {self.min_rows}")
        if not isinstance(job, wire.TrainJob | wire.EvaluateJob):
            return
        if items := self.data.items(split):
            fewest = items.survey.rarest
        else:
            y = self._samples(split)[1]
            fewest = None if y.is_floating_point() else _rows_of_rarest(y)
        if "weight" in job.setup.loss.settings and fewest and fewest < self.min_rows:
            raise DataError(f"class weights could single out a class of {counted(fewest, 'row')}")

    def has_small_class(self, y: Tensor) -> bool:
        """A metric such as AUC weighs each class alike, so it could rest on a rare one's rows."""
        if self.min_rows == 1 or not bool((y == y.long()).all()):
            return False
        # Each column of floats is a question of its own, as with several labels for a row.
        questions = y.reshape(len(y), -1).T if y.is_floating_point() else [y]
        return any(0 < _rows_of_rarest(each) < self.min_rows for each in questions)

    def why_changed(self, job: wire.Job, records: bool) -> str | None:
        """Says so if the rows are nearly those of an earlier report. If not, may record them."""
        if not self._tracks(job) or (split := split_of(job)) in self._recorded:
            return None
        if self._ledger.rows_changed(self._distinct(split), self.min_rows, records):
            return (
                f"the {split} set of {self.data.name!r} differs by fewer than {self.min_rows} rows "
                f"from data that {self.data.owner!r} has reported on, so the difference of two "
                "reports would show those rows"
            )
        if records:
            self._recorded.add(split)
        return None

    def record_rows(self, job: wire.Job) -> None:
        """After a person's approval, which also covers a small change."""
        if self._tracks(job) and (split := split_of(job)) not in self._recorded:
            self._ledger.rows_changed(self._distinct(split), 0, records=True)
            self._recorded.add(split)

    def secret_order(self) -> Tensor:
        """An order of the training rows that is the same for as long as the rows are."""
        return self._hashed("train").argsort(stable=True)

    def secret_seed(self, tensors: Iterable[Tensor]) -> int:
        return int.from_bytes(self._ledger.secret_digest(digest_of("seed", tensors), 7))

    def basis(
        self, job: wire.Job, weights: Tensor, work: tuple[int, int] | None, state: Iterable[Tensor]
    ) -> wire.ReportBasis:
        """What the aggregators compare between sums."""
        if not (self.is_strict and self.quorum) or self.is_charged(job):
            return wire.ReportBasis(work)
        model = digest_of((type(job).__name__, split_of(job)), [weights])
        own = self._ledger.secret_digest(digest_of(None, state))
        version = self._ledger.version_of(self._distinct("train"))
        return wire.ReportBasis(work, model, own, version, self.quorum.at_least)

    def _tracks(self, job: wire.Job) -> bool:
        """The number of rows is public, so a count tells nothing new of a change."""
        return self.min_rows > 1 and not (self.is_charged(job) or isinstance(job, wire.CountJob))

    def _samples(self, split: SplitName) -> HostedPair:
        if (samples := self.data.samples(split)) is None:
            raise DataError(f"{self.data.name!r} has no samples to {split} on")
        return samples

    def _hashed(self, split: SplitName) -> Tensor:
        """A keyed hash of each row, which the order of the file's columns does not change."""
        if split not in self._hashes:
            hashes = (self._ledger.secret_digest(row, 8) for row in self._contents(split))
            self._hashes[split] = torch.tensor(np.frombuffer(b"".join(hashes), np.int64))
        return self._hashes[split]

    def _contents(self, split: SplitName) -> Iterator[bytes]:
        """The ledger stores hashes of these, so they must not change."""
        if items := self.data.items(split):
            yield from (items.survey.digests[row] for row in items.survey.labelled.tolist())
            return
        (x, y), names = self._samples(split), self.data.listing().names
        if names.columns and isinstance(x, Tensor) and x.ndim == 2:
            x = x[:, np.argsort([each.casefold() for each in names.columns])]
        if names.classes and not y.is_floating_point():
            y = torch.from_numpy(np.argsort([c.casefold() for c in names.classes]).argsort())[y]
        inputs = (row for chunk in in_chunks(x) for row in chunk.numpy())
        yield from (a.tobytes() + b.tobytes() for a, b in zip(inputs, y.numpy(), strict=True))

    def _distinct(self, split: SplitName) -> Tensor:
        """The hashes in order. Equal rows are numbered, so that one more of them is a change."""
        hashes = self._hashed(split).sort().values
        return hashes + torch.arange(len(hashes)) - torch.searchsorted(hashes, hashes)


def _rows_of_rarest(y: Tensor) -> int:
    """The fewest rows that a class occurs in, or 0. Many tokens of one text are still one row."""
    ordered = y.reshape(len(y), -1).sort().values
    is_first = torch.ones_like(ordered, dtype=torch.bool)
    is_first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    counts = ordered[is_first & (ordered != IGNORED)].unique(return_counts=True)[1]
    return int(counts.min()) if len(counts) else 0


def split_of(job: wire.Job) -> SplitName:
    return job.split if isinstance(job, wire.EvaluateJob) else "train"
