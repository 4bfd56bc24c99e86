"""What we rely on in each private name of torch. After an upgrade, a failure here names the change.

The last tests check that each name has such a test, and that no other module uses a private name.
"""

import ast
import importlib
import io
import re
import subprocess
import sys
from collections import OrderedDict, namedtuple
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import Tensor, nn
from torch.library import Library
from torch.optim import optimizer as optimizers
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from hushtorch import torch_internals as ti
from hushtorch.tensors import early_kernels

aten = torch.ops.aten
SOURCE = Path(ti.__file__)


class Wrapper(Tensor):
    """Has no data, and raises at each op that reaches it."""

    __torch_function__ = ti.disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise Dispatched(op)


class Dispatched(Exception):
    pass


def wrapper(cls=Wrapper):
    early_kernels._register_kernels()  # Without its fallback, the spare key has no kernels.
    layout = (2, 3), (1, 2), 4, None, torch.float64, torch.strided
    return ti.make_wrapper_subclass(cls, *layout, *ti.WRAPPER_OPTIONS)


def test_an_op_tells_its_overload_and_schema():
    op = aten.add.out
    assert isinstance(op, ti.OpOverload) and not isinstance(aten.add, ti.OpOverload)
    assert (ti.overload_name(op), ti.overload_name(aten.relu.default)) == ("out", "default")
    schema = ti.schema_of(op)
    assert (schema.name, schema.is_mutable) == ("aten::add", True)
    assert not ti.schema_of(aten.add.Tensor).is_mutable
    first, _, alpha, out = schema.arguments
    assert (first.name, str(first.type), first.alias_info) == ("self", "Tensor", None)
    assert (str(alpha.type), alpha.has_default_value(), alpha.default_value) == ("number", True, 1)
    assert out.is_out and out.alias_info.is_write
    assert out.alias_info.before_set == schema.returns[0].alias_info.before_set


def test_an_ops_kernels_can_be_called_directly():
    x = torch.ones(2, 2)
    assert ti.raw_kernel(aten.add.Tensor)(x, x, alpha=2).tolist() == [[3, 3]] * 2
    linear = ti.kernel_for(aten.linear.default, ti.DispatchKey.CompositeImplicitAutograd)
    assert linear(x, x).tolist() == [[2, 2]] * 2


def test_decompositions_are_found():
    x = torch.tensor([-4.0, 1.5])
    assert ti.can_decompose(aten.linear.default) and not ti.can_decompose(aten.mm.default)
    assert ti.decomposition_table[aten.hardsigmoid.default](x).tolist() == [0, 0.75]


def test_foreach_copy_writes_each_target():
    targets = [torch.zeros(1), torch.zeros(2)]
    ti.foreach_copy_(targets, [torch.ones(1), torch.tensor([2, 3])])
    assert [each.tolist() for each in targets] == [[1], [2, 3]]


def test_fake_tensors_give_the_cpus_shapes_and_strides_without_memory():
    with ti.FakeTensorMode(allow_fallback_kernels=False):
        result = torch.zeros(2**20, 2**21).t().relu()
    assert (result.shape, result.stride(), result.device.type) == (
        (2**21, 2**20),
        (1, 2**21),
        "cpu",
    )


def test_pytrees_keep_their_containers():
    pair = namedtuple("Pair", "first second")
    tree = {"a": [1, "text"], "b": pair(2, None)}
    leaves, nesting = ti.tree_flatten(tree)
    assert leaves == ti.tree_leaves(tree) == [1, "text", 2, None]
    assert ti.tree_unflatten(leaves, nesting) == tree
    assert hash(nesting) == hash(ti.tree_flatten(tree)[1])
    assert ti.tree_map(str, tree)["b"].second == "None"
    assert ti.tree_map_only(int, lambda n: -n, tree) == {"a": [-1, "text"], "b": (-2, None)}


def test_a_wrapper_has_its_layout_and_sends_ops_to_python():
    x = wrapper()
    assert (x.shape, x.stride(), x.storage_offset(), x.dtype) == ((2, 3), (1, 2), 4, torch.float64)
    assert type(x) is Wrapper and x.is_cpu and not x.requires_grad
    assert torch._C._dispatch_keys(x).has(ti.SPARE_KEYS.highestPriorityTypeId())
    assert not torch.overrides.has_torch_function_unary(x)
    with pytest.raises(Dispatched, match=r"aten\.neg"):
        x.neg()
    with ti.disable_torch_dispatch():
        aten.as_strided_(x, (3, 2), (2, 1), 4)
    assert x.shape == (3, 2)


def test_the_spare_key_comes_before_autograd_and_can_be_skipped():
    x, library, seen = wrapper().requires_grad_(), Library("aten", "IMPL"), []
    # `square` is a composite, which autograd would have turned into `pow`.
    library.impl("square", lambda tensor: seen.append(tensor) or tensor, ti.SPARE_KEY_NAME)
    try:
        assert x.square() is x and torch.tensor(3).square() == 9 and len(seen) == 1
        with ti.exclude_dispatch_keys(ti.SPARE_KEYS), pytest.raises(Dispatched, match="pow"):
            x.square()
    finally:
        library._destroy()


def test_a_registered_rule_comes_before_the_classes_own_dispatch():
    class Ruled(Wrapper):
        pass

    ti.register_dispatch_for_aten(Ruled, lambda cls, op, types, args, kwargs: torch.tensor(7))
    assert wrapper(Ruled).neg() == 7
    with pytest.raises(Dispatched):
        wrapper().neg()


def test_a_subclasses_torch_function_can_be_turned_off():
    class Refusing(Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise Dispatched

    x = torch.ones(1).as_subclass(Refusing)
    with ti.disable_subclass_torch_function():
        assert x.neg().item() == -1


def test_a_dispatch_mode_sees_ops_from_its_push_to_its_pop():
    class Recording(ti.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    x, seen = torch.ones(1), []
    ti.push_dispatch_mode(Recording())
    x.neg()
    ti.pop_dispatch_mode()
    x.abs()
    assert seen == [aten.neg.default]


def test_two_tensors_swap_their_data_even_under_a_view():
    first, second = torch.zeros(2), torch.ones(3)
    view = first[:1]
    ti.swap_tensor_impl(first, second)
    assert (first.tolist(), second.tolist(), view.tolist()) == ([1, 1, 1], [0, 0], [0])


def test_views_share_a_base_and_a_version():
    x = torch.zeros(2, 2)
    assert ti.view_base(x) is None and ti.view_base(x[0][1:]) is x
    before = ti.version_of(x)
    x[0].add_(1)
    assert ti.version_of(x) == before + 1


def test_a_version_can_be_put_back():
    x = torch.zeros(1).add_(1)
    ti.set_versions((x,), (0,))
    assert ti.version_of(x) == 0


def test_lazy_conjugation_negation_and_zeros():
    x = torch.tensor([1 + 2j])
    ti.set_conj_bit(x, True)
    ti.set_neg_bit(x, True)
    assert x.is_conj() and x.is_neg() and x.clone().item() == -1 + 2j
    zeros = torch._efficientzerotensor(2)
    assert ti.is_zero_tensor(zeros) and not ti.is_zero_tensor(zeros.clone())


def test_the_parts_of_a_sparse_tensor_that_is_not_coalesced():
    x = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    indices, values = ti.sparse_indices(x), ti.sparse_values(x)
    assert (indices.tolist(), values.tolist()) == ([[1, 1]], [2, 3])
    ti.validate_sparse_coo(indices, values, (2,))
    with pytest.raises(RuntimeError):
        ti.validate_sparse_coo(indices, values, (1,))


def test_an_attribute_makes_a_subclass_a_parameter():
    x = wrapper()
    assert not isinstance(x, nn.Parameter)
    setattr(x, ti.IS_PARAMETER, True)
    assert isinstance(x, nn.Parameter)


def test_a_leafs_hooks_can_be_copied_to_another():
    old, new, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    old.register_hook(lambda grad: grad * 5)
    old.register_post_accumulate_grad_hook(seen.append)
    setattr(new, ti.BACKWARD_HOOKS, OrderedDict(getattr(old, ti.BACKWARD_HOOKS)))
    setattr(new, ti.POST_ACCUMULATE_HOOKS, getattr(old, ti.POST_ACCUMULATE_HOOKS))
    new.backward()
    assert new.grad == 5 and seen[0] is new


def test_a_loaders_worker_asks_for_the_storage_before_it_stacks_a_batch():
    def refuse(tensor):
        raise LookupError("asked for the storage")

    rows = [torch.ones(1).as_subclass(type("Row", (Tensor,), {ti.TYPED_STORAGE: refuse}))]
    with pytest.raises(LookupError, match="asked for the storage"):
        list(DataLoader(rows, num_workers=1, timeout=60, multiprocessing_context="fork"))


def test_the_backward_pass_can_be_seen_from_inside():
    y, seen = torch.ones(1, requires_grad=True).exp(), []
    y.grad_fn.register_prehook(
        lambda grads: seen.extend([ti.current_graph_task_id(), ti.current_autograd_node()])
    )
    y.backward()
    assert seen[0] != -1 and seen[1].name() == "ExpBackward0"
    assert (ti.current_graph_task_id(), ti.current_autograd_node()) == (-1, None)


def test_autograd_numbers_its_nodes_in_order():
    x, expected = torch.ones(1, requires_grad=True), ti.next_sequence_number()
    numbers = [ti.sequence_number_of(x.exp().grad_fn) for _ in range(2)]
    assert numbers == [expected, expected + 1]


def test_every_batch_norm_has_one_base():
    kinds = nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.InstanceNorm1d, nn.LayerNorm
    assert [issubclass(each, ti.BatchNormBase) for each in kinds] == [True] * 3 + [False] * 2


def test_a_modules_members_are_in_three_dicts():
    module = nn.BatchNorm1d(1)
    module.child = nn.ReLU()
    assert list(vars(module)[ti.PARAMETERS]) == ["weight", "bias"]
    assert list(vars(module)[ti.SUBMODULES]) == ["child"]
    vars(module)[ti.BUFFERS]["running_mean"] = replacement = torch.ones(1)
    assert module.running_mean is replacement


def test_a_state_dicts_metadata_is_saved_and_not_checked():
    model, file = nn.Linear(1, 1), io.BytesIO()
    state = model.state_dict()
    getattr(state, ti.STATE_DICT_METADATA)["ours"] = {"note": "text"}
    torch.save(state, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert getattr(loaded, ti.STATE_DICT_METADATA)["ours"] == {"note": "text"}
    model.load_state_dict(loaded)


def test_the_hooks_of_a_module_and_an_optimizer_are_found():
    module = nn.Linear(1, 1)
    optimizer, shared = torch.optim.SGD(module.parameters()), nn.modules.module
    for hooks, register in [
        (ti.forward_pre_hooks(module), module.register_forward_pre_hook),
        (ti.forward_hooks(module), module.register_forward_hook),
        (ti.backward_pre_hooks(module), module.register_full_backward_pre_hook),
        (ti.backward_hooks(module), module.register_full_backward_hook),
        (ti.step_hooks(optimizer)[0], optimizer.register_step_pre_hook),
        (ti.step_hooks(optimizer)[1], optimizer.register_step_post_hook),
        (ti.GLOBAL_STEP_HOOKS[0], optimizers.register_optimizer_step_pre_hook),
        (ti.GLOBAL_STEP_HOOKS[1], optimizers.register_optimizer_step_post_hook),
        (ti.GLOBAL_MODULE_HOOKS[0], shared.register_module_forward_pre_hook),
        (ti.GLOBAL_MODULE_HOOKS[1], shared.register_module_forward_hook),
        (ti.GLOBAL_MODULE_HOOKS[2], shared.register_module_full_backward_pre_hook),
        (ti.GLOBAL_MODULE_HOOKS[3], shared.register_module_full_backward_hook),
    ]:
        with register(print):
            assert print in hooks.values(), register.__name__
        assert print not in hooks.values(), register.__name__


def test_a_function_under_vmap_can_reach_the_whole_batch():
    whole = torch.arange(6.0).view(2, 3)

    def function(column):
        assert ti.is_batched(column) and not ti.is_batched(whole)
        assert ti.unwrap_batched(column) is whole and ti.batch_dim_of(column) == 1
        assert ti.transforms_are_active()
        with ti.disable_functorch():  # vmap would refuse a random op.
            ones = torch.empty(3, 2).bernoulli_(1.0)
        return column + ti.add_batch_dim(ones.cumsum(0), 0, ti.current_vmap_level())

    assert torch.vmap(function, in_dims=1)(whole).tolist() == [[1, 4], [3, 6], [5, 8]]
    assert not ti.transforms_are_active()


def test_buffers_outside_the_state_dict_are_listed():
    module = nn.BatchNorm1d(2)
    module.register_buffer("derived", torch.ones(1), persistent=False)
    assert getattr(module, ti.NON_PERSISTENT_BUFFERS) == {"derived"}


def test_a_checkpointed_function_can_tell_in_both_of_its_runs():
    seen = []

    def square(x):
        seen.append(ti.is_checkpointing())
        return x * x

    x = torch.ones(2, requires_grad=True)
    checkpoint(square, x, use_reentrant=False).sum().backward()
    square(x)
    assert seen == [True, True, False]


def test_the_fp32_precision_is_the_public_one_and_convolutions_inherit_it():
    before = ti.get_fp32_precision("cuda", "all")
    assert before == torch.backends.cudnn.fp32_precision
    try:
        ti.set_fp32_precision("cuda", "all", "ieee")
        assert torch.backends.cudnn.fp32_precision == "ieee"
        assert ti.get_fp32_precision("cuda", "conv") == torch.backends.cudnn.conv.fp32_precision
    finally:
        ti.set_fp32_precision("cuda", "all", before)


def test_deterministic_mode_fills_new_memory():
    try:
        ti.set_deterministic_algorithms(True, warn_only=True)
        assert torch.is_deterministic_algorithms_warn_only_enabled()
        assert torch.empty(100).isnan().all()
    finally:
        ti.set_deterministic_algorithms(False, warn_only=False)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("name", ["cudnn", "mkldnn"])
def test_a_backend_can_be_switched(name):
    is_enabled, set_enabled = ti.BACKEND_SWITCHES[name]
    before = is_enabled()
    try:
        set_enabled(not before)
        assert getattr(torch.backends, name).enabled is is_enabled() is (not before)
    finally:
        set_enabled(before)


def test_a_call_from_torchs_python_is_told_from_a_users():
    class Count:
        def __float__(self):
            seen.append(ti.is_called_by_torch())
            return 1.0

        def add_(self, step):
            pass

    norm, seen = nn.BatchNorm1d(1, momentum=None), []
    vars(norm)[ti.BUFFERS]["num_batches_tracked"] = Count()
    norm(torch.ones(2, 1))
    float(Count())
    assert seen == [True, False]


def test_a_modules_check_that_a_name_is_free_is_told_from_a_lookup():
    class Member:
        def __get__(self, module, owner):
            if ti.is_called_to_register_member():
                raise AttributeError("taken")
            return "ours"

    for value in nn.ReLU(), nn.Parameter(torch.ones(1)), nn.Buffer(torch.ones(1)):
        module = type("Hooked", (nn.Module,), {"taken": Member()})()
        module.taken = value
        assert module.taken == "ours" and module.__getattr__("taken") is value


def test_torch_branches_on_a_variance_and_on_a_mask_in_the_functions_that_we_know():
    # Stands for our dispatch, which is all that lies between torch's `if` and the question.
    scope = {"__name__": "hushtorch.watched", "ask": ti.value_check_in_progress, "seen": []}
    watched_bool = eval("lambda self: bool(seen.append(ask()))", scope)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 1), 1, enable_nested_tensor=False)
    x = torch.ones(2, 2, 2)
    with mock.patch.object(Tensor, "__bool__", watched_bool):
        nn.functional.gaussian_nll_loss(x, x, x)
        encoder(x, x[0])
        bool(x)
    assert scope["seen"] == ["negative variance", "causal mask", None]


@pytest.mark.slow
def test_transformers_branches_on_a_padding_mask_in_the_functions_that_we_know():
    from transformers import BertConfig, BertModel, GPT2Config, GPT2LMHeadModel

    scope = {"__name__": "hushtorch.watched", "ti": ti, "seen": []}
    asking = "(ti.value_check_in_progress(), ti.is_in_stock_generate())"
    watched_bool = eval(f"lambda self: bool(seen.append({asking}))", scope)
    sizes = {"vocab_size": 5, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    no_end = {"bos_token_id": None, "eos_token_id": None}
    decoder, encoder = (
        GPT2LMHeadModel(GPT2Config(**sizes, **no_end)),
        BertModel(BertConfig(**sizes)),
    )
    ids = torch.ones(2, 3, dtype=torch.long)
    with mock.patch.object(Tensor, "__bool__", watched_bool):
        decoder(ids, attention_mask=ids)
        encoder(ids, attention_mask=ids)
        assert {*scope["seen"]} == {("padding mask", False)}
    inside = []
    decoder.register_forward_hook(lambda *given: inside.append(ti.is_in_stock_generate()))
    decoder.generate(ids, attention_mask=ids, max_new_tokens=1)
    decoder(ids)
    assert inside == [True, False]


def test_a_distribution_is_seen_to_broadcast_to_validate_and_to_sample():
    seen = set()

    class Watched(Tensor):
        @property
        def device(self):
            seen.add(("device", ti.is_called_by_sampler()))
            return torch.device("cpu")

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            name = function.__name__
            seen.add((name, "broadcasts", ti.is_broadcasting_parameters()))
            seen.add((name, "validates", ti.is_validating_distribution()))
            seen.add((name, "simplex", ti.is_validating_simplex()))
            seen.add((name, ti.sampler_with_plain_noise()))
            seen.add((name, "rejects", ti.is_rejection_sampling()))
            return super().__torch_function__(function, types, args, kwargs)

    x = torch.ones(2).as_subclass(Watched)
    torch.distributions.Normal(x, x).rsample()
    nn.init.trunc_normal_(x)
    torch.distributions.Categorical(x.abs())
    assert seen >= {
        ("_is_all_true", "simplex", False),
        ("_is_all_true", "simplex", True),
        ("device", True),
        ("broadcast_tensors", "broadcasts", True),
        ("_is_all_true", "broadcasts", False),
        ("_is_all_true", "validates", True),
        ("_is_all_true", None),
        ("add", "Normal.rsample"),
        ("add", "validates", False),
        ("add", "rejects", False),
        ("normal_", "rejects", True),
    }


def test_the_compiler_skips_a_marked_function_and_its_callees():
    def record(graph, inputs):
        ops.extend(node.target for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    def callee(x):
        return x.tanh()

    def marked(x):
        return callee(x.cos())

    ops = []
    ti.never_compile(marked)
    torch.compile(lambda x: marked(x.sin()), backend=record)(torch.ones(1))
    assert ops == ["sin"]


@pytest.mark.slow
def test_importing_it_loads_nothing_more_of_torch():
    program = """if True:
        import sys, torch, hushtorch
        before = set(sys.modules)
        import hushtorch.torch_internals
        print(*set(sys.modules) - before, *{"torch._dynamo", "sympy"} & set(sys.modules))
    """
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert loaded.split() == ["hushtorch.torch_internals"]


def exported_names():
    names = set()
    for node in ast.parse(SOURCE.read_text()).body:
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.ImportFrom):
            names |= {each.name for each in node.names if each.asname == each.name}
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            names |= {each.id for each in ast.walk(target) if isinstance(each, ast.Name)}
    return {name for name in names if not name.startswith("_")}


def test_each_name_has_a_test():
    nodes = ast.walk(ast.parse(Path(__file__).read_text()))
    attributes = (each for each in nodes if isinstance(each, ast.Attribute))
    tested = {each.attr for each in attributes if ast.unparse(each.value) == "ti"}
    assert {"schema_of", "OpOverload", "BUFFERS", "kernel_for"} <= exported_names()
    assert exported_names() - tested == set()


OTHER_MODULES = {
    str(path.relative_to(SOURCE.parent)): ast.parse(path.read_text(encoding="utf-8"))
    for path in SOURCE.parent.rglob("*.py")
    if path != SOURCE
}
PYTHONS_OWN = {"_exit", "_getframe", "_fields", "_replace", "_asdict"}


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[^\W_]\w*", name) is not None


def names_defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store()):
                yield name


def members_of_torchs_objects():
    module = nn.Linear(1, 1)
    objects = Tensor, module, torch.optim.SGD(module.parameters()), aten.add, aten.add.Tensor
    # Our pointers have a `_handle` of their own.
    return {name for each in objects for name in dir(each) if is_private(name)} - {"_handle"}


OURS = {name for tree in OTHER_MODULES.values() for name in names_defined_in(tree)} | PYTHONS_OWN
TORCHS_MEMBERS = members_of_torchs_objects()


def private_names_in(tree):
    """A private name is torch's if it is reached from torch, or is not one that we define."""
    defined_here = set(names_defined_in(tree))
    for node in ast.walk(tree):
        match node:
            case ast.Import() | ast.ImportFrom():
                for each in node.names:
                    path = ".".join(filter(None, [getattr(node, "module", None), each.name]))
                    if path.startswith("torch.") and any(map(is_private, path.split("."))):
                        yield path
            case ast.Attribute(value=owner, attr=name) if is_private(name):
                owner = ast.unparse(owner)
                is_from_torch = owner.partition(".")[0] in ("torch", "nn", "optim", "Tensor")
                is_own_member = owner in ("self", "cls") and name in defined_here
                is_ours = is_own_member or name in OURS - TORCHS_MEMBERS
                if owner not in ("aten", "torch.ops.aten") and (is_from_torch or not is_ours):
                    yield name
            case ast.Constant(value=str(name)) if name in TORCHS_MEMBERS:
                yield name
            case ast.ClassDef(bases=[base]) if re.search(r"nn\.|optim\.|Tensor", ast.unparse(base)):
                yield from TORCHS_MEMBERS & {getattr(each, "name", None) for each in node.body}


def test_no_other_module_uses_a_private_name_of_torch():
    found = {name: sorted(private_names_in(tree)) for name, tree in OTHER_MODULES.items()}
    assert len(found) > 200
    uses = {name: private for name, private in found.items() if private}
    assert not uses, f"move these to torch_internals.py, and test each in this file: {uses}"


@pytest.mark.parametrize(
    "code",
    [
        "import torch._dynamo",
        "from torch._C import Graph",
        "from torch.optim import _functional",
        "torch._foreach_add_(a, b)",
        "nn.modules.conv._ConvNd",
        "op._schema",
        "tensor._version",
        "node._saved_result",
        "getattr(module, '_modules')",
        "class Net(nn.Module):\n def size(self): return len(self._buffers)",
        "class Net(nn.Module):\n def _apply(self, function): pass",
    ],
)
def test_the_search_finds_each_way_to_use_a_private_name(code):
    assert list(private_names_in(ast.parse(code)))


def test_each_private_op_that_we_name_exists():
    nodes = (node for tree in OTHER_MODULES.values() for node in ast.walk(tree))
    attributes = (each for each in nodes if isinstance(each, ast.Attribute))
    private = [each for each in attributes if is_private(each.attr)]
    names = {each.attr for each in private if ast.unparse(each.value).endswith("aten")}
    assert "_softmax" in names
    assert {name for name in names if not hasattr(aten, name)} == set()
    importlib.import_module("torch.nn.modules.linear_cross_entropy")  # It defines `torch_nn` ops.
    for name in early_kernels.KERNELS:
        namespace, packet = re.split(r"::|\.", name)[:2]
        assert hasattr(getattr(torch.ops, namespace), packet), name
