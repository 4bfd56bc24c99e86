"""The flags of `train` and `infer`. They include all of AriaNN's, with its defaults."""

import argparse
from pathlib import Path

from hushtorch.cli import choices
from hushtorch.cli.options import FlagGroup, add_table_flags, column_names


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model MODEL (--dataset SOURCE | --hosted TAG) [options]"
    parser.epilog = "Underscores work too, as in --batch_size."

    add = FlagGroup(parser, "the model")
    text = f"{', '.join(choices.MODELS)}, or your own module:factory or file.py:factory"
    add.option("model", str, "MODEL", text, required=True)
    text = "weights: safetensors, a state dict, hf:OWNER/REPOSITORY, or hosted:WORKER/TAG"
    add.option("load", str, "FILE", text)
    add.option("save", Path, "FILE", "reveal the weights, and write .safetensors, .pt or .pth")

    add = FlagGroup(parser, "the data")
    text = f"{', '.join(choices.DATA_SETS)}, or your own table, NumPy file or folder of images"
    add.option("dataset", str, "SOURCE", text)
    add.option("hosted", str, "TAG", "instead, what the workers of --cluster host under this tag")
    add.option("join", str, "TAG", "another owner's table, to join with that of --hosted")
    add.option("on", column_names, "A,B,...", "the key of the join (default: the owners' own)")
    add.switch("no-standardise", "train on a table's columns as they are")
    add.option("data-dir", Path, "DIR", "where named data sets are kept")
    add.option("test-data", Path, "SOURCE", "your own test set")
    add.option("test-fraction", float, "F", "what to hold out if there is no test set", default=0.2)
    add.option("train-items", int, "N", "train on a sample of at most N items")
    add.option("test-items", int, "N", "test or infer on a sample of at most N items")
    add_table_flags(add)
    add.option("classes", str, "A,B,...", "the class names, in the order of the model's outputs")
    add.option("image-size", int, "N", "resize a folder's images to N by N")
    add.switch("unlabelled", "the data has no labels (infer only)")

    add = FlagGroup(parser, "the loop")
    add.switch("train", "train, which makes infer the same as train")
    add.switch("test", "have infer give the accuracy in the clear too; train always tests")
    add.option("batch-size", int, "N", "items in a batch", default=128)
    add.option("test-batch-size", int, "N", "items in a test batch (default: the batch size)")
    add.option("epochs", int, "N", "passes over the training set", default=15)
    add.option("lr", float, "F", "the learning rate", default=0.01)
    add.option("momentum", float, "F", "the momentum of SGD, the usual optimizer (default: 0.9)")
    text = "instead, one of torch.optim, as in adam or adamw:weight_decay=0.1, or module:Class"
    add.option("optimizer", str, "NAME", text)
    text = "default: mse for network1, lenet and resnet18, else cross-entropy"
    add.option("loss", str, None, text, choices=choices.LOSSES)
    add.option("class-weight", str, "F,F,...", "each class's weight in the loss, or balanced")
    add.option("seed", int, "N", "for the first weights, the order and the samples", default=0)

    add = FlagGroup(parser, "differential privacy for each row, by DP-SGD")
    add.option("epsilon", float, "F", "what the weights and the test score may cost together")
    add.option("delta", float, "F", "the chance that they tell more (default: 1e-5)")
    add.option("clip", float, "F", "the largest L2 norm of one row's gradient (default: 1)")

    add = FlagGroup(parser, "checkpoints, of which each holder keeps its own share")
    add.option("checkpoint", str, "NAME", "save the run under this name after each epoch")
    add.option("checkpoint-every", int, "N", "and also after every N batches of an epoch")
    add.switch("resume", "go on from the checkpoint, if there is one")

    add = FlagGroup(parser, "the encryption")
    add.option("cluster", Path, "FILE", "use the running holders and dealer that this TOML names")
    add.option("protocol", str, "NAME", "how to compare, such as tree or fss", default="tree")
    add.option("holders", int, "N", "parties that hold a share", default=2)
    add.option("precision-bits", int, "N", "fractional bits", default=choices.DEFAULT_PRECISION)
    add.switch("preprocess", "deal ahead of each batch, and time online and offline apart")
    add.switch("websockets", "each party in a process of its own, which is the default")
    add.switch("virtual", "all the parties in this process, which hides nothing from it")
    add.option("device", str, "DEVICE", "where the parties compute, such as cuda (default: cpu)")
    add.option("latency-ms", float, "F", "simulate this one-way delay on each link", default=0)
    add.option("bandwidth-mbps", float, "F", "simulate this many megabits a second on each link")
    add.switch("fp-only", "no sharing: the same loop in fixed point")
    add.switch("public", "no sharing: the same loop in floating point")

    add = FlagGroup(parser, "the results")
    add.option("log-interval", int, "N", "show loss or accuracy every N batches", default=10)
    add.switch("auc", "score the area under the ROC curve, as is the default for most tables")
    add.switch("no-auc", "do not")
    add.switch("comm-info", "also show the total traffic, by kind")
    add.switch("verbose", "also show each layer's range and cost, and a line at each log interval")
    add.option("json", Path, "FILE", "write the settings and results")
    add.option("plot", Path, "FILE", "draw the curves")
    add.option(
        "predictions", Path, "FILE", "reveal each test item's predicted class or number, as CSV"
    )
