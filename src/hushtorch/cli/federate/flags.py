"""The flags of `federate`. They include all of LEAF's, in its spellings."""

import argparse
from pathlib import Path

from hushtorch.cli.choices import ALGORITHMS, LEAF_MODELS, LEAF_SETS, MODELS, PARTITIONS
from hushtorch.cli.options import FlagGroup, add_table_flags, column_names


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (--data SOURCE | --cluster FILE --hosted NAME) [options]"
    parser.epilog = "Underscores work too, as in --num_rounds."

    add = FlagGroup(parser, "the data")
    text = "a LEAF folder, a folder of tables, a play, synthetic, or a data set to --partition"
    add.option("data", str, "SOURCE", f"{text}. Or your own module:function, which returns one")
    add.option("collate-fn", str, "MODULE:FUNCTION", "makes a batch of a list of items")
    text = f"which of LEAF's sets it is: {', '.join(LEAF_SETS)}"
    add.option("dataset", str, "NAME", text, choices=LEAF_SETS, also=["-dataset"])
    add.option("data-dir", Path, "DIR", "where named data sets are kept")
    add.option("test-data", Path, "SOURCE", "the test set of a data set to --partition")
    add.option("split", float, "F", "set this part aside for testing", nargs="?", const=0.1)
    add.option("split-by", str, None, "how to", choices=["sample", "user"], default="sample")
    add.option("hold-out", float, "F", "the part of the clients that never train")
    add_table_flags(add)
    add.option("classes", str, "N|A,B,...", "how many classes there are, or their names in order")
    add.option("image-size", int, "N", "resize a folder's images to N by N")
    add.option("images", Path, "DIR", "celeba's images")
    add.option("vocabulary-size", int, "N", "words of sent140 and reddit (default: 10000)")
    add.option("vocabulary", Path, "FILE", "their words, one a line, in place of the commonest")
    add.option("stride", int, "N", "characters from one sample of a play to the next (default: 1)")

    add = FlagGroup(parser, "the owners' workers, in place of --data")
    add.option("cluster", Path, "FILE", "the cluster file that names them")
    add.option("hosted", str, "NAME", "the name or a tag of the data set that they host")
    add.option("model-name", str, "NAME", "the model's name in their configs, if they list several")
    add.option("deadline", float, "SECONDS", "how long a round waits for a client (default: 600)")

    add = FlagGroup(parser, "making clients")
    add.option("partition", str, None, "how to divide the data (default: iid)", choices=PARTITIONS)
    add.option("clients", int, "N", "how many to make (default: 100, or 30 for synthetic)")
    add.option("alpha", float, "F", "synthetic's (default: 1), or dirichlet's (default: 0.5)")
    add.option("beta", float, "F", "synthetic's (default: 1)")
    add.option("shards", int, "N", "shards for each client (default: 2)")
    add.option("column", str, "COLUMN", "the column that names each row's client")

    add = FlagGroup(parser, "the training")
    names = ", ".join(LEAF_MODELS + MODELS)
    text = f"{names}, or your own module:factory (default: the set's own)"
    add.option("model", str, "MODEL", text, also=["-model"])
    add.option("load", Path, "FILE", "the first weights, or a folder of peft's adapters")
    text = "patterns such as *.bn.*, for the layers that stay with each client"
    # torchrun refuses --local anywhere on its line, as an abbreviation of its own flags.
    add.option("local", column_names, "A,B,...", text, action="extend", also=["--keep-local"])
    text = f"{', '.join(ALGORITHMS)} or module:Class, combined as in fedprox:mu=1+rfa"
    add.option("algorithm", str, "NAME", text, default="fedavg")
    add.option("num-rounds", int, "N", "rounds (default: 100)", also=["--rounds"])
    text = "clients in a round, or under fedbuff those that train at a time (default: 10)"
    add.option("clients-per-round", int, "N", text)
    text = "LEAF's rounds, evaluations and clients a round for the set"
    add.option("time", str, None, text, choices=["small", "medium", "large"], also=["-t"])
    add.option("num-epochs", int, "N", "local passes a round (default: 1)", also=["--epochs"])
    add.option("minibatch", float, "F", "in place of epochs, one step on this part of the samples")
    add.option("batch-size", int, "N", "samples in a local batch, or 0 for all", default=10)
    add.option("lr", float, "F", "the local learning rate", default=0.01, also=["-lr"])
    add.option("lr-decay", float, "F", "multiply the rate by this after each round")
    add.option("optimizer", str, "NAME", "one of torch.optim, as in sgd:momentum=0.9, or your own")
    add.option("loss", str, "MODULE:FUNCTION", "your own loss(output, y)")
    add.option("class-weight", str, "F,F,...", "each class's weight in the loss, or balanced")
    add.option("accuracy", str, "MODULE:FUNCTION", "your own accuracy(output, y), for each sample")
    add.option("compress", str, "NAME", "send less, as in topk:0.01 or quantize:8")
    add.option("seed", int, "N", "for the first weights, the data and the rounds", default=0)
    add.switch("no-batching", "train the clients one at a time")
    add.option("device", str, "DEVICE", "where the clients train, such as cuda (default: cpu)")

    add = FlagGroup(parser, "faulty clients")
    add.option("stragglers", float, "F", "the part of a round that does not finish", default=0.0)
    add.option("dropouts", float, "F", "the part of a round that never reports", default=0.0)
    add.option("corrupted", float, "F", "the part of the clients that attack", default=0.0)
    add.option("attack", str, None, "what they do", choices=["flip", "noise", "nan"])

    add = FlagGroup(parser, "simulated time, in which a client usually takes a second")
    add.option("slow", float, "F", "the part of the clients that are slow")
    add.option("slowdown", float, "F", "how many times longer those take (default: 10)")
    add.option("jitter", float, "F", "each time varies by up to this part of it")

    add = FlagGroup(parser, "privacy")
    text = "secure aggregation, among these aggregators (default: a,b, or a cluster's holders)"
    add.option("secure", str, "A,B,...", text, nargs="?", const="")
    add.option("quorum", int, "N", "the fewest clients whose sum is revealed, or that make a round")
    add.option("epsilon", float, "F", "differential privacy for each row, at this cost in all")
    add.switch("dp", "client-level differential privacy")
    add.option("clip", float, "F", "the largest norm of a row's gradient or an update (default: 1)")
    add.option(
        "clip-quantile", float, "F", "adapt --dp's norm, so this part of the updates fits it"
    )
    add.option("clip-lr", float, "F", "how fast it adapts (default: 0.2)")
    add.option("noise-multiplier", float, "F", "--dp's noise, as a multiple of that (default: 1)")
    add.option("delta", float, "F", "the delta at which epsilon is given (default: 1e-5)")
    add.option("weight-cap", int, "N", "the samples at which a weight stops growing (default: 1)")
    add.option("bounds", str, "NAME=F,...", "the norms of what else leaves a client, as in loss=5")

    add = FlagGroup(parser, "the results")
    add.option("eval-every", int, "N", "rounds between evaluations, or 0 (default: ten in all)")
    add.option("eval-sets", str, "A,B,...", "of train, test, val, held_out (default: all but val)")
    add.option("eval-clients", int, "N", "score at most N clients of each set")
    add.switch("use-val-set", "score the val set in place of the test set")
    text = "more scores: auc, f1, balanced_accuracy, or your own module:function(outputs, labels)"
    add.option("metrics", column_names, "A,B,...", text, action="extend")
    add.option("evaluate", str, "MODULE:FUNCTION", "your own evaluate(round, model), giving a dict")
    add.option("metrics-dir", Path, "DIR", "where the CSV files go", default="metrics")
    add.option("metrics-name", str, "NAME", "the start of their names", default="metrics")
    add.option("checkpoint", Path, "FILE", "write the run's state after each round")
    add.switch("resume", "go on from the checkpoint")
    text = "write the last weights, as .safetensors, .pt or .pth, or peft's adapters to a folder"
    add.option("save", Path, "FILE", text)
    add.option("save-personal", Path, "DIR", "write each client's own layers, of --local or ditto")
    add.option("plot", Path, "FILE", "draw the curves")
