"""The memory of federated runs on large models. On Linux only.

    python benchmarks/federated_memory.py lora PLAYS.txt
    python benchmarks/federated_memory.py workers [--gigabytes 2]

`lora` simulates 1,000 clients, 10 a round, on SmolLM2-135M in bfloat16 with float32 LoRA. It needs
the `language` extra. `workers` trains a float32 model over two owners who are also the aggregators,
with secure sums and a checkpoint, and checks a round against plain torch.
"""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import local_workers
import psutil
import torch
from timing import Finding, memory_of, report
from torch import nn

import hushtorch as sy
from hushtorch import federated as fl

SMOLLM, OWNERS, WIDTH, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", ["north", "south"], 4096, 20
FACTORY = """
import torch
from torch import nn


def large():
    # The weights are mapped from their file, as Transformers does.
    state = torch.load({path!r}, mmap=True)
    with torch.device("meta"):
        layers = [nn.Linear(*each.shape[::-1]) for each in state.values() if each.ndim == 2]
    model = nn.Sequential(*layers)
    model.load_state_dict(state, assign=True)
    return model
"""


def lora(options: argparse.Namespace) -> Iterator[Finding]:
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    blocks = options.plays.read_text(encoding="utf-8").split("\n\n")
    items = [
        {"input_ids": ids} for ids in tokenizer(blocks, truncation=True, max_length=64)["input_ids"]
    ]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    clients = fl.partition(items, 1020, collate_fn=collator).hold_out(20 / 1020)
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8))
    with tempfile.TemporaryDirectory() as folder:
        result = fl.simulate(
            model,
            clients,
            rounds=options.rounds,
            batch_size=4,
            lr=1e-3,
            optimizer=torch.optim.AdamW,
            eval_every=options.rounds,
            eval_sets=["held_out"],
            checkpoint=(path := Path(folder, "run")),
        )
        stored = path.stat().st_size
    first, last = (each.scores["held_out"].loss for each in (result.initial, result))
    seconds, peak = statistics.median(r.seconds for r in result.history), memory_of("self", "VmHWM")
    yield (
        f"{len(clients):,} clients: the held-out loss goes from {first:.3f} to {last:.3f}",
        last < first,
    )
    yield (
        f"{peak / 1e9:.2f} GB at the peak, {seconds:.1f} s a round, "
        f"{result.history[0].costs[0].bytes_written / 1e6:.2f} MB from a client, "
        f"{stored / 1e6:.1f} MB in the checkpoint",
        peak < 4e9,
    )


def workers(options: argparse.Namespace) -> Iterator[Finding]:
    x, y = torch.randn(2, ROWS, 8).mul(64).round() / 64, torch.arange(2 * ROWS).view(2, -1) % 2
    with tempfile.TemporaryDirectory() as name:
        folder, roles = Path(name), f"holders = {OWNERS}\n"
        model, tables = _large_model(folder, options.gigabytes), {}
        for owner, inputs, labels in zip(OWNERS, x.tolist(), y.tolist(), strict=True):
            rows = [[*"abcdefgh", "label"], *([*r, n] for r, n in zip(inputs, labels, strict=True))]
            (folder / f"{owner}.csv").write_text("\n".join(",".join(map(str, r)) for r in rows))
            tables[owner] = (
                f'[data.rows]\npath = "{owner}.csv"\nlabel = "label"\nclasses = [0, 1]\n{roles}'
                f'policy = "aggregate"\nowners = {OWNERS}\nat_least = 2\n'
                'models = { large = "nets:large" }\n'
            )
        with (
            local_workers.running(folder, tables, roles, version=2) as pids,
            sy.connect(folder / "cluster.toml") as cluster,
        ):
            run = functools.partial(fl.train, model, cluster, data="rows", batch_size=None, lr=0.1)
            run = functools.partial(run, secure=fl.SecureAggregation(*OWNERS), eval_every=0)
            first = run(rounds=1, checkpoint=folder / "run").model[0].weight.detach()
            history = run(rounds=2, checkpoint=folder / "run", resume=True).history
            peaks = {"the coordinator": memory_of("self", "VmHWM")}
            for owner, pid in pids.items():
                sessions = psutil.Process(pid).children(recursive=True)
                peaks[owner] = max(memory_of(each.pid, "VmHWM") for each in sessions)
        weight = model[0].weight
        loss = nn.functional.cross_entropy(model(x.flatten(0, 1)), y.flatten())
        step = -0.1 * torch.autograd.grad(loss, weight)[0]
        error = float((first - weight.detach() - step).norm() / step.norm())
        size = sum(each.nbytes for each in model.parameters())
        yield (
            f"{size / 1e9:.2f} GB of weights: a round is within {error:.0e} of torch",
            error < 0.01,
        )
        shown = ", ".join(f"{party} {peak / 1e9:.1f} GB" for party, peak in peaks.items())
        seconds = " and ".join(f"{each.seconds:.0f} s" for each in history)
        yield (
            f"Peaks: {shown}. The rounds took {seconds}",
            all(r.participants == 2 for r in history),
        )


def _large_model(folder: Path, gigabytes: float) -> nn.Module:
    sizes = [8, *[WIDTH] * (1 + round(gigabytes * 1e9 / (4 * WIDTH**2))), 2]
    layers = nn.Sequential(*map(nn.Linear, sizes, sizes[1:]))
    for layer in layers:  # So that a gradient passes through all of them.
        nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
    torch.save(layers.state_dict(), path := str(folder / "weights.pt"))
    del layers, layer
    (folder / "nets.py").write_text(source := FACTORY.format(path=path))
    exec(source, namespace := {})
    return namespace["large"]()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    (command := commands.add_parser("lora")).set_defaults(run=lora)
    command.add_argument("plays", type=Path, help="a text file of speeches, between blank lines")
    command.add_argument("--rounds", type=int, default=3)
    (command := commands.add_parser("workers")).set_defaults(run=workers)
    command.add_argument("--gigabytes", type=float, default=2)
    options = parser.parse_args()
    report([options.run(options)])


if __name__ == "__main__":
    main()
