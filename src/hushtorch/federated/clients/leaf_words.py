"""LEAF's sets of words: tweets and Reddit comments."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushtorch.federated.client_data import Pair
from hushtorch.federated.clients.leaf_files import User
from hushtorch.federated.clients.leaf_inputs import Reader

PADDING, UNKNOWN = 0, 1
_RESERVED = ("<PAD>", "<UNK>")
_TOKEN = re.compile(r"[\w']+|[.,!?;]")
_TWEET_TOKENS, _TEXT_FIELD = 25, 4


class Words(Reader):
    """Numbers words as it meets them, and renumbers them once the vocabulary is chosen."""

    def __init__(self, classes: int | None) -> None:
        super().__init__(classes)
        self._seen = {word: number for number, word in enumerate(_RESERVED)}
        self._final: Tensor | None = None

    def commonest(self, inputs: Iterable[Tensor], size: int) -> list[str]:
        """The words for a vocabulary of this size, with ties in alphabetical order."""
        counts = np.zeros(len(self._seen), np.int64)
        for x in inputs:
            np.add.at(counts, x.numpy().ravel(), 1)
        words = [word for word, at in self._seen.items() if at > UNKNOWN and counts[at]]
        words.sort(key=lambda word: (-counts[self._seen[word]], word))
        return words[: size - len(_RESERVED)]

    def use_vocabulary(self, words: Iterable[str]) -> None:
        self.vocabulary = tuple(dict.fromkeys((*_RESERVED, *map(str, words))))
        numbers = {word: number for number, word in enumerate(self.vocabulary)}
        self._final = torch.tensor([numbers.get(word, UNKNOWN) for word in self._seen])

    def expand(self, x: Tensor, y: Tensor) -> Pair:
        return self._renumbered(x), y

    def _renumbered(self, words: Tensor) -> Tensor:
        return words if self._final is None else self._final[words]

    def _numbered(self, rows: list[list[str]]) -> Tensor:
        seen = self._seen
        numbers = [[seen.setdefault(word, len(seen)) for word in row] for row in rows]
        return torch.tensor(numbers, dtype=torch.int32)


class Tweets(Words):
    def read(self, user: User) -> Pair:
        rows = []
        for sample, record in enumerate(user.x):
            is_whole = isinstance(record, list) and len(record) > _TEXT_FIELD
            if not is_whole or not isinstance(text := record[_TEXT_FIELD], str):
                raise user.error("x is not a record whose fifth field is the text", sample)
            tokens = _TOKEN.findall(text.lower())[:_TWEET_TOKENS]
            # Pad in front, so that an LSTM's last step is the last word.
            rows.append([_RESERVED[PADDING]] * (_TWEET_TOKENS - len(tokens)) + tokens)
        return self._numbered(rows), self.labels(user)


class Comments(Words):
    """Each comment is a list of sequences, and each sequence becomes a sample."""

    _length = 0

    def read(self, user: User) -> Pair:
        inputs, targets = [], []
        for sample, (x, y) in enumerate(zip(user.x, user.y, strict=True)):
            if not isinstance(y, dict) or not {"target_tokens", "count_tokens"} <= y.keys():
                raise user.error('y must have "target_tokens" and "count_tokens"', sample)
            tokens, following, counted = map(_sequences, (x, y["target_tokens"], y["count_tokens"]))
            self._length = self._length or (len(tokens[0]) if tokens else 0)
            for part in (tokens, following, counted):
                if [len(row) for row in part] != [self._length] * len(tokens):
                    cause = "x, target_tokens and count_tokens need as many sequences"
                    raise user.error(f"{cause}, each of {self._length} tokens", sample)
            if not all(isinstance(word, str) for row in tokens + following for word in row):
                raise user.error("the tokens must be strings", sample)
            inputs += tokens
            targets += [
                [word if counts else _RESERVED[PADDING] for word, counts in zip(*rows, strict=True)]
                for rows in zip(following, counted, strict=True)
            ]
        return self._numbered(inputs), self._numbered(targets)

    def use_vocabulary(self, words: Iterable[str]) -> None:
        super().use_vocabulary(words)
        self.classes = len(self.vocabulary or ())

    def expand(self, x: Tensor, y: Tensor) -> Pair:
        return self._renumbered(x), self._renumbered(y)


def _sequences(value: Any) -> list[list[Any]]:
    if not isinstance(value, list):
        return [[value]]
    return value if all(isinstance(row, list) for row in value) else [value]
