"""Text generation with pretrained models on a local cluster, which downloads them.

    python benchmarks/generation.py costs [--latency-ms 20]
    python benchmarks/generation.py text [--weights shared]

`costs` gives the first token's and a later token's cost, for one prompt. `text` compares greedy
text with the plain model's.
"""

import argparse
import copy
import itertools
import statistics
import time

import torch
import transformers
from timing import memory_of, print_row

import hushtorch as sy

MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "t5-small": "google-t5/t5-small",
}
PROMPTS = [
    "The patient came to the clinic with a fever and",
    "Interest rates rose again in March, so the bank",
    "The capital of Australia is",
    "To bake bread, you first need to",
    "Dear colleagues, I am writing to",
    "The contract ends if either party",
    "In 1969, two astronauts",
    "My laptop will not start because",
    "The three largest planets are",
    "A good night's sleep helps",
    "The jury found that the driver",
    "Our sales fell by 12% after",
    "Once upon a time, a fox",
    "The train to the coast leaves at",
    "Water boils when",
    "She opened the letter and",
    "The best way to learn a language is",
    "Side effects of this drug include",
    "The river flooded the village, and",
    "A prime number is",
]
NEW_TOKENS = 20
NEAR_TIE = 0.01
"""In logits. The other token is then at least 99% as likely."""


def load(name: str, prompts: list[str]) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    is_t5 = name.startswith("t5")
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    side = "right" if is_t5 else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name], padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [f"translate English to German: {each}" if is_t5 else each for each in prompts]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    return kind.from_pretrained(MODELS[name], dtype=torch.float32), dict(batch)


def costs(name: str, options: argparse.Namespace) -> dict[str, str]:
    model, batch = load(name, PROMPTS[:1])
    sampling = {"do_sample": True, "top_k": options.top_k} if options.top_k else {}
    with sy.local_cluster("alice", "bob", "dealer", latency_ms=options.latency_ms) as workers:
        *holders, dealer = workers
        if options.weights == "shared":
            sy.share(model, *holders, crypto_provider=dealer)
        ids = sy.share(batch["input_ids"], *holders, crypto_provider=dealer)
        sy.synchronize()
        marks = [(time.perf_counter(), 0, 0, 0)]
        with sy.traffic() as sent:

            def mark(_: int) -> None:
                sy.synchronize()
                marks.append((time.perf_counter(), sent.rounds, sent.bytes, sent.dealer_bytes))

            mask = batch["attention_mask"]
            sy.generate(model, ids, options.tokens, mask, **sampling, on_token=mark)
        peak = max(memory_of(each.pid, "VmHWM") for each in holders)
    first, *later = (
        [after - before for before, after in zip(*pair, strict=True)]
        for pair in itertools.pairwise(marks)
    )
    seconds, rounds, sizes, dealt = zip(*later, strict=True)
    return {
        "First token": f"{first[0]:.1f} s, {first[2] / 1e6:,.0f} MB",
        "Later token": f"{statistics.median(seconds):.2f} s",
        "Rounds": f"{statistics.mean(rounds):,.0f} (most {max(rounds):,})",
        "MB": f"{statistics.mean(sizes) / 1e6:.1f} (most {max(sizes) / 1e6:.1f})",
        "MB dealt": f"{statistics.mean(dealt) / 1e6:.1f}",
        "A holder's memory": f"{peak / 1e9:.1f} GB",
    }


def text(name: str, options: argparse.Namespace) -> dict[str, str]:
    model, batch = load(name, PROMPTS)
    plain = copy.deepcopy(model).double()
    expected = plain.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False)
    with sy.local_cluster("alice", "bob", "dealer") as (*holders, dealer):
        if options.weights == "shared":
            sy.share(model, *holders, crypto_provider=dealer)
        ids, mask = (
            sy.share(batch[each], *holders, crypto_provider=dealer)
            for each in ("input_ids", "attention_mask")
        )
        got = sy.generate(model, ids, NEW_TOKENS, mask).get()
    got = got[:, : expected.shape[1]]  # Transformers stops once every text has ended.
    gaps = [gap(plain, batch, got, expected, row) for row in range(len(got))]
    differing = [each for each in gaps if each is not None]
    near = sum(each < NEAR_TIE for each in differing)
    return {
        "Same text": str(len(got) - len(differing)),
        "Near ties": str(near),
        "Wrong": str(len(differing) - near),
        "Gaps in logits": ", ".join(f"{each:.1e}" for each in differing),
    }


@torch.no_grad()
def gap(model, batch, got, expected, row) -> float | None:
    """At the first token to differ, how far the plain model's logit for ours is below its top."""
    places = (got[row] != expected[row]).nonzero()
    if not len(places):
        return None
    place, is_real = places[0].item(), batch["attention_mask"][row].bool()
    prompt = batch["input_ids"][row][is_real]
    if model.config.is_encoder_decoder:
        logits = model(prompt[None], decoder_input_ids=got[row, None, :place]).logits[0, -1]
    else:
        logits = model(torch.cat([prompt, got[row, len(is_real) : place]])[None]).logits[0, -1]
    return (logits.max() - logits[got[row, place]]).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["costs", "text"])
    parser.add_argument("--models", nargs="+", choices=[*MODELS], default=[*MODELS])
    parser.add_argument("--weights", choices=["public", "shared"], default="public")
    parser.add_argument("--latency-ms", type=float, default=0)
    parser.add_argument("--tokens", type=int, default=NEW_TOKENS, help="for costs")
    parser.add_argument("--top-k", type=int, help="for costs: sample among so many")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for number, name in enumerate(options.models, 1):
        row = (costs if options.job == "costs" else text)(name, options)
        print_row({"Model": name, "Weights": options.weights} | row, number)


if __name__ == "__main__":
    main()
