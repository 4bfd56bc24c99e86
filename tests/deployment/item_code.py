"""The code of owners who host tokens, images or data sets of their own."""

import json
import random

import lora_models
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence


def adapted():
    return lora_models.lora("gpt2", torch.bfloat16)


class Bag(nn.Module):
    """It refuses a text with no tokens, as a model with packed sequences does."""

    def __init__(self, classes=3):
        super().__init__()
        self.words, self.mix = nn.Embedding(20, 4), nn.Linear(4, 4)
        self.head = nn.Linear(4, classes)

    def forward(self, input_ids, attention_mask):
        if not attention_mask.any(1).all():
            raise ValueError("a text is empty")
        words = self.mix(self.words(input_ids)) * attention_mask[..., None]
        return self.head(words.sum(1) / attention_mask.sum(1, keepdim=True))


def line(classes, features):
    return nn.Sequential(nn.Flatten(), nn.Linear(features, classes))


def notes(path):
    return json.loads(path.read_text())


def padded(items):
    ids = pad_sequence([torch.tensor(each["input_ids"]) for each in items], batch_first=True)
    labels = torch.tensor([each["labels"] for each in items])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def made_up_note():
    return {"input_ids": [1, 2, 3], "labels": 0}


class Points(torch.utils.data.Dataset):
    """It reads its file for each item, and adds noise from torch's generator."""

    def __init__(self, path):
        self.path = path

    def __len__(self):
        return len(notes(self.path))

    def __getitem__(self, index):
        note = notes(self.path)[index]
        return torch.tensor([len(note["input_ids"]), 1.0]) + self.noise(), note["labels"]

    def noise(self):
        return torch.randn(2) / 10


class Restless(Points):
    def noise(self):
        return random.random()


def total(x):
    return x.sum()
