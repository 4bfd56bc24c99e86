"""Runs torch's own op_db and module_db on pointers, against the same calls on local tensors."""

import copy
import warnings

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree

import hushtorch as sy


def always():
    return True


def tensors_in(tree):
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]


def samples_of(op, requires_grad=False):
    # `sample_inputs` would spend most of its time inspecting the stack.
    return op.sample_inputs_func(op, "cpu", torch.float32, requires_grad)


def module_samples(name, dtype, training):
    info = MODULES[name]
    torch.manual_seed(0)
    samples = info.module_inputs_func(
        info, device="cpu", dtype=dtype, requires_grad=True, training=training
    )
    return [each for each in samples if each.forward_input is not None]


def thinned(samples, limit):
    return samples[:: max(1, len(samples) // limit) if limit else 1]


def takes_a_tensor(op):
    """Factories, such as `ones`, have no pointer to act on. The jiterator needs a GPU."""
    sample = next(iter(samples_of(op)), None)
    has_tensor = sample and tensors_in([sample.input, sample.args, sample.kwargs])
    return bool(has_tensor) and not op.name.startswith("jiterator")


with warnings.catch_warnings(action="ignore"):
    OPS = {
        op.full_name: op
        for op in op_db
        if torch.float32 in op.supported_dtypes("cpu") and takes_a_tensor(op)
    }
MODULES = {module.name: module for module in module_db}


def is_rnn_input(item):
    return isinstance(item, PackedSequence)


def map_tensors(convert, tree):
    """The same tensor twice becomes the same copy twice. A packed sequence's sizes stay local."""
    copies = {}

    def visit(item):
        if is_rnn_input(item):
            return item._replace(data=visit(item.data))
        if not isinstance(item, torch.Tensor):
            return item
        if id(item) not in copies:
            copies[id(item)] = convert(item)
        return copies[id(item)]

    return pytree.tree_map(visit, tree, is_leaf=is_rnn_input)


def fresh(tensor):
    """A copy with the strides that sending gives."""
    copied = tensor.detach().clone()
    if tensor.layout is torch.strided and copied.stride() != tensor.stride():
        copied = copied.clone(memory_format=torch.contiguous_format)
        copied = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(copied)
    return copied.requires_grad_(tensor.requires_grad)


def fetched(item):
    return item.detach().get() if isinstance(item, sy.RemoteTensor) else item


def assert_same(got, expected, values=always, strides=True):
    got, expected = pytree.tree_leaves(got), pytree.tree_leaves(expected)
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert ours.requires_grad == theirs.requires_grad
            if strides and theirs.layout is torch.strided and theirs.numel():
                pairs = zip(theirs.shape, ours.stride(), theirs.stride(), strict=True)
                assert all(n == 1 or a == b for n, a, b in pairs), "the strides differ"
        if values() and theirs is not None:
            torch.testing.assert_close(fetched(ours), theirs, equal_nan=True)
        assert (ours is None) == (theirs is None)


def upstream_for(result):
    gradient = torch.randn_like(result.to_dense())
    return gradient.sparse_mask(result.detach()) if result.is_sparse else gradient


def run_both(function, arguments, worker, values=always, backward=False):
    """`function` gets the arguments, and returns its results and the leaves to differentiate."""
    local = map_tensors(fresh, arguments)
    remote = map_tensors(lambda each: sy.send(each, worker), local)
    outcomes = []
    for each in local, remote:
        torch.manual_seed(1)
        outcomes.append(function(each, each is remote))
    (expected, local_leaves), (got, remote_leaves) = outcomes
    assert_same(got, expected, values)
    assert_same(tensors_in(remote), tensors_in(local), values)
    places = [i for i, each in enumerate(tensors_in(expected)) if each.requires_grad]
    if not backward or not places:
        return
    upstream = [upstream_for(tensors_in(expected)[i]) for i in places]
    gradients = [
        torch.autograd.grad(
            [tensors_in(results)[i] for i in places],
            [each for each in leaves if each.requires_grad],
            [convert(each) for each in upstream],
            allow_unused=True,
        )
        for results, leaves, convert in [
            (got, remote_leaves, lambda each: sy.send(each, worker)),
            (expected, local_leaves, lambda each: each),
        ]
    ]
    assert_same(*gradients, values, strides=False)


def check_op(name, worker, limit=None, values=always, variant="op", backward=False):
    op = OPS[name]
    function = getattr(op, variant)

    def call(arguments, is_remote):
        first, args, kwargs = arguments
        return function(first, *args, **kwargs), tensors_in(arguments)

    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        for sample in thinned(list(samples_of(op, backward)), limit):
            if variant == "op" or not sample.broadcasts_input:
                arguments = sample.input, sample.args, sample.kwargs
                run_both(call, arguments, worker, values, backward=backward)


def check_module(name, worker, training, limit=None, values=always):
    info = MODULES[name]
    with warnings.catch_warnings(action="ignore"):
        for sample in thinned(module_samples(name, torch.float32, training), limit):
            built = sample.constructor_input
            local = info.module_cls(*built.args, **built.kwargs).float().train(training)
            remote = sy.send(copy.deepcopy(local), worker)

            def call(arguments, is_remote, local=local, remote=remote):
                module, (args, kwargs) = remote if is_remote else local, arguments
                leaves = [*tensors_in(arguments), *module.parameters()]
                return module(*args, **kwargs), leaves

            arguments = sample.forward_input.args, sample.forward_input.kwargs
            run_both(call, arguments, worker, values, backward=True)
            assert_same(remote.state_dict(), local.state_dict(), values)
