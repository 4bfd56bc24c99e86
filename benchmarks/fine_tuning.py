"""Tunes a pretrained model with LoRA on two owners' texts, on real workers, beside plain torch.

North has speeches from the first half of a file of plays, and south from the second. Each hosts its
tokens under the policy `ask`, and holds shares. DistilBERT learns whether a speech is a question,
from its words alone, and distilgpt2 learns the next token. The plain run is a loop of stock torch
on the model's own loss, with the same first weights and batches, and no dropout.

    python benchmarks/fine_tuning.py PLAYS.txt [--model distilgpt2] [--steps 12] [--epsilon 3]

With --epsilon it measures steps of DP-SGD, which has no loss curve. It needs the `language` extra.
"""

import argparse
import contextlib
import copy
import functools
import itertools
import random
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import local_workers
import numpy as np
import peft
import psutil
import torch
import transformers
from timing import Finding, memory_of, report
from torch import Tensor, nn
from torch.nn import functional

import hushtorch as sy
from hushtorch.policy.state_folder import StateFolder

OWNERS, TOLERANCE, LR = ["north", "south"], 0.02, 1e-3
MODELS = {"distilbert": "distilbert/distilbert-base-uncased", "distilgpt2": "distilbert/distilgpt2"}


def adapted(name: str) -> nn.Module:
    if name == "distilbert":
        base = transformers.AutoModelForSequenceClassification.from_pretrained(MODELS[name])
        config = peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"])
    else:
        # The same function as its own "gelu_new", in one op instead of eight.
        options = {"activation_function": "gelu_pytorch_tanh"}
        base = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], **options)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True)
    return peft.get_peft_model(base, config)  # The base stays in eval mode.


def tokens(options: argparse.Namespace) -> list[dict[str, Tensor]]:
    """Each owner's rows, of which half are questions."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[options.model])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    blocks = options.plays.read_text(encoding="utf-8").split("\n\n")
    speeches = [" ".join(block.split("\n")[1:]) for block in blocks]
    speeches = [each for each in speeches if 3 < len(each.split()) < options.length * 0.7]
    count, middle, parts = options.steps * options.batch_size // 4, len(speeches) // 2, []
    for own in (speeches[:middle], speeches[middle:]):
        draw = random.Random(0)
        texts = [t for end in "?." for t in draw.sample([s for s in own if s[-1] == end], count)]
        draw.shuffle(texts)
        labels = torch.tensor([each[-1] == "?" for each in texts]).long()
        if options.model == "distilbert":
            texts = [re.sub(r"[?.!]", "", each) for each in texts]
        padded = {"padding": "max_length", "truncation": True, "max_length": options.length}
        part = tokenizer(texts, return_tensors="pt", return_token_type_ids=False, **padded)
        if options.model == "distilgpt2":
            labels = part["input_ids"].masked_fill(part["attention_mask"] == 0, -100)
        parts.append({**part, "labels": labels})
    return parts


@contextlib.contextmanager
def running(folder: Path) -> Iterator[dict[str, int]]:
    """Starts the workers, and yields their process ids. The owners approve every request."""
    roles, limits = (
        f'holders = {OWNERS}\ndealer = "dealer"\n',
        f"[limits]\nthreads = {max(1, psutil.cpu_count() // 2)}\n",
    )
    tables = dict.fromkeys([*OWNERS, "dealer"], limits)
    for name in OWNERS:
        tables[name] += (
            f'[data.speeches]\nkind = "tokens"\npath = "{name}.npz"\nmin_rows = 5\n{roles}'
        )

    def approve() -> None:
        while not is_over.wait(0.2):
            for state in [StateFolder(folder / f"{owner}-state") for owner in OWNERS]:
                for request in state.waiting():
                    with contextlib.suppress(sy.UsageError):  # It was answered just before.
                        state.answer(request, True, False)

    with local_workers.running(folder, tables, roles, version=2) as workers:
        is_over = threading.Event()
        threading.Thread(target=approve, daemon=True).start()
        try:
            yield workers
        finally:
            is_over.set()


def plain_run(model: nn.Module, data: dict[str, Tensor], size: int) -> tuple[list[float], float]:
    """Each step's loss, and the median seconds of a step."""
    optimizer, losses, seconds = torch.optim.AdamW(model.parameters(), LR), [], []
    for rows in torch.arange(len(data["labels"])).split(size):
        started = time.perf_counter()
        loss = model(**{name: each[rows] for name, each in data.items()}).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - started)
    return losses, statistics.median(seconds)


def recorded_loss(losses: list[Tensor], logits: Tensor, labels: Tensor) -> Tensor:
    """`fit` reports a loss for each epoch, and this keeps each step's, still shared."""
    if logits.ndim == 3:
        logits, labels = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    loss = functional.cross_entropy(logits, labels)
    losses += [loss.detach()] * loss.requires_grad
    return loss


def tune(options: argparse.Namespace) -> Iterator[Finding]:
    model, parts, losses, marks = adapted(options.model), tokens(options), [], []
    pooled = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    plain_model = copy.deepcopy(model)
    expected, plain_seconds = plain_run(plain_model, pooled, options.batch_size)
    if options.epsilon:
        settings = {"privacy": sy.Privacy(epsilon=options.epsilon)}
    else:
        settings = {"shuffle": False, "loss": functools.partial(recorded_loss, losses)}

    def mark(*ignored: object) -> None:
        sy.synchronize()
        marks.append((time.perf_counter(), sent.rounds, sent.bytes, sent.dealer_bytes))

    def optimizer(parameters: list[Tensor], lr: float) -> torch.optim.Optimizer:
        made = torch.optim.AdamW(parameters, lr)
        made.register_step_post_hook(mark)
        return made

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for owner, part in zip(OWNERS, parts, strict=True):
            np.savez(folder / f"{owner}.npz", **part)
        with running(folder) as pids, sy.connect(folder / "cluster.toml") as cluster:
            speeches = sy.HostedDataset(cluster, "speeches")
            with sy.traffic() as sent:
                mark()
                settings |= {"batch_size": options.batch_size, "optimizer": optimizer, "lr": LR}
                result = sy.fit(model, speeches, only="trainable", **settings)
            sessions = {name: psutil.Process(pid).children()[0].pid for name, pid in pids.items()}
            peaks = {
                n: memory_of(pid, "VmHWM") for n, pid in (sessions | {"script": "self"}).items()
            }
            started = time.perf_counter()
            tuned, *curve = result.reveal(result.model, *losses)
            revealing = time.perf_counter() - started

    steps = [[b - a for a, b in zip(*pair, strict=True)] for pair in itertools.pairwise(marks)]
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    print(f"{options.model}, {speeches}: {trained:,} trained weights")
    print(f"{len(steps)} steps of {options.batch_size} rows and {options.length} tokens")
    later = map(statistics.median, zip(*steps[1:], strict=True))
    for title, (seconds, rounds, own, dealt) in {"First": steps[0], "Later": later}.items():
        sizes = f"{own / 1e6:,.0f} MB among the holders, {dealt / 1e6:,.0f} MB from the dealer"
        print(f"{title} step: {seconds:.1f} s, {rounds:,.0f} rounds, {sizes}")
    print(f"Plain step: {plain_seconds:.2f} s. Approval and reveal: {revealing:.1f} s")
    print("Peak memory:", ", ".join(f"{name} {each / 1e9:.1f} GB" for name, each in peaks.items()))
    if options.epsilon:
        noise = f"epsilon {result.epsilon:.2f}, noise multiplier {result.noise_multiplier:.2f}"
        yield noise, result.epsilon <= options.epsilon
        return
    for step, (ours, theirs) in enumerate(zip(map(float, curve), expected, strict=True), 1):
        error = abs(ours / theirs - 1)
        yield f"step {step}: loss {ours:.4f}, plain {theirs:.4f}, {error:.3%}", error < TOLERANCE
    with torch.no_grad():
        before, ours, theirs = (each(**pooled).loss.item() for each in (model, tuned, plain_model))
    summary = f"loss on all rows: {before:.4f} before, {ours:.4f} after, plain {theirs:.4f}"
    yield summary, ours < before and abs(ours / theirs - 1) < TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plays", type=Path, help="a text file with SPEAKER: above each speech")
    parser.add_argument("--model", choices=[*MODELS], default="distilbert")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=8, help="a multiple of 4")
    parser.add_argument("--length", type=int, default=16, help="tokens in a row")
    parser.add_argument("--epsilon", type=float, help="train by DP-SGD")
    options = parser.parse_args()
    if options.steps < 2 or options.batch_size % 4 or options.steps * options.batch_size < 12:
        parser.error("take at least 2 steps and 12 rows, in batches of a multiple of 4")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    report([tune(options)])


if __name__ == "__main__":
    main()
