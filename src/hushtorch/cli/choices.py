"""The names and defaults that flags offer.

They are copied from the library, which cannot be imported without torch. A test keeps them equal.
"""

MODELS = ("network1", "network2", "lenet", "alexnet", "vgg16", "resnet18", "mlp")
LEAF_MODELS = ("cnn", "log_reg", "stacked_lstm", "bag_log_reg")
DATA_SETS = ("mnist", "fashion-mnist", "cifar10", "tiny-imagenet", "hymenoptera")
LEAF_SETS = ("femnist", "shakespeare", "sent140", "celeba", "synthetic", "reddit")
PARTITIONS = ("iid", "dirichlet", "shards", "column")
LOSSES = ("mse", "cross-entropy")
ALGORITHMS = (
    "rfa",
    "discountedgradients",
    "ditto",
    "fedadagrad",
    "fedadam",
    "fedavg",
    "fedavgm",
    "fedbuff",
    "feddane",
    "fednova",
    "fedprox",
    "fedsgd",
    "fedsvrg",
    "fedyogi",
    "finetune",
    "fixedsteps",
    "innerouter",
    "krum",
    "median",
    "pipelinedfedsvrg",
    "scaffold",
    "superquantile",
    "trimmedmean",
)
DEFAULT_PRECISION = 20
DEFAULT_DAYS = 825
