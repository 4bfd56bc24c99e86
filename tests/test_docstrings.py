"""Runs the examples in docstrings, and checks that each public callable is fully documented."""

import ast
import doctest
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import pytest
import torch
from parties import Parties
from torch import nn

import hushtorch as sy
from hushtorch import data, pysyft, zoo
from hushtorch import federated as fl
from hushtorch.tensors.modules import require_tensor

PACKAGE = Path(sy.__file__).parent
MAIN = [
    *(sy.send, sy.get, sy.move, sy.func2plan, sy.fix_precision, sy.share, sy.encrypt, sy.decrypt),
    *(sy.reveal_to, sy.save, sy.load, sy.preprocess, sy.dry_run, sy.fit, sy.predict, sy.traffic),
    *(sy.TorchHook, sy.VirtualWorker, sy.local_cluster, sy.connect, sy.FederatedDataLoader),
    *(sy.generate, fl.simulate, fl.partition, data.load, zoo.load_weights),
]


def examples():
    """One case for each docstring with `>>>`. Those with processes or Transformers are slow."""
    for path in sorted(PACKAGE.rglob("*.py")):
        if ">>>" not in path.read_text(encoding="utf-8"):
            continue
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
        for found in doctest.DocTestFinder().find(module, globs={}):
            if found.examples:
                is_slow = any(
                    calls(found, f"sy.{f}") for f in ("local_cluster", "connect", "generate")
                )
                yield pytest.param(found, id=found.name, marks=[pytest.mark.slow] * is_slow)


def calls(example, function):
    return any(f"{function}(" in each.source for each in example.examples)


EXAMPLES = list(examples())


@pytest.fixture
def cluster_file(tmp_path, monkeypatch):
    """Three running workers, and a `cluster.toml` for them in the working folder."""
    roles = {"holders": ["north", "south"], "dealer": "east"}
    tables = {
        "north": ("accounts", "id,income\n1,900\n2,800\n3,700"),
        "south": ("purchases", "id,spent\n3,10\n4,20\n1,30"),
    }
    workers = {"east": {}}
    for owner, (name, text) in tables.items():
        (path := tmp_path / f"{name}.csv").write_text(text)
        workers[owner] = {"data": {name: {"path": path, "key": "id"} | roles}}
    with Parties(tmp_path, workers, **roles) as parties:
        monkeypatch.chdir(parties.cluster_file().parent)
        yield


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_example_gives_what_it_shows(example, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HUSHTORCH_SAVES", raising=False)
    if calls(example, "sy.connect"):
        request.getfixturevalue("cluster_file")
    workers = {
        name: sy.VirtualWorker(id=name).clear_objects() for name in ("alice", "bob", "dealer")
    }
    example.globs.update(workers, sy=sy, fl=fl, torch=torch, nn=nn)
    assert not any(each.options.get(doctest.SKIP) for each in example.examples)
    report = []
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    assert runner.run(example, out=report.append).failed == 0, "".join(report)


@pytest.mark.parametrize("function", MAIN, ids=lambda each: each.__name__)
def test_each_main_function_has_an_example_that_calls_it(function):
    found = {case.id: case.values[0] for case in EXAMPLES}
    example = found.get(f"{function.__module__}.{function.__qualname__}")
    assert example and calls(example, function.__name__)


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("hushtorch")


def section(doc, title):
    """The indented lines under `title:`, without their indent."""
    found = re.search(rf"^{title}:\n((?: +.*\n|\n)+)", doc + "\n", re.MULTILINE)
    return textwrap.dedent(found[1]) if found else ""


def entries(doc, title):
    return set(re.findall(r"^\**([\w.]+)(?: \(.*?\))?:\s+\S", section(doc, title), re.MULTILINE))


def syntax_of(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def own_nodes(node):
    """All that is in a function's body, but not in the functions that it defines."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.Lambda | ast.ClassDef):
            yield child
            yield from own_nodes(child)


def body_of(function):
    statements = syntax_of(function).body
    return list(own_nodes(ast.Module(statements, [])))


def errors_raised_by(function):
    """A bare `raise` passes an error on, and NotImplementedError marks a method to override."""
    raised = [each.exc for each in body_of(function) if isinstance(each, ast.Raise) and each.exc]
    return {ast.unparse(getattr(each, "func", each)) for each in raised} - {"NotImplementedError"}


def functions_called_by(function):
    """Leaves out a call on constants alone, which the caller cannot cause to fail."""
    scope = inspect.unwrap(function).__globals__
    found = [
        scope.get(ast.unparse(each.func))
        for each in body_of(function)
        if isinstance(each, ast.Call) and not " ".join(map(ast.unparse, each.args)).isupper()
    ]
    return [each for each in found if inspect.isfunction(each) and is_ours(each)]


def gaps_in_function(function, doc):
    if not doc:
        return ["a docstring"]
    parameters, listed = inspect.signature(function).parameters, entries(doc, "Args")
    gaps = []
    if unlisted := [name for name in parameters if name not in {"self", "cls", *listed}]:
        gaps.append(f"Args: {', '.join(unlisted)}")
    if unknown := sorted(listed - parameters.keys()):
        gaps.append(f"the parameters that it lists: {', '.join(unknown)}")
    results = [each for each in body_of(function) if isinstance(each, ast.Return | ast.Yield)]
    if any(each.value for each in results) and not (
        section(doc, "Returns") or section(doc, "Yields")
    ):
        gaps.append("Returns")
    # It must name each class of error that it raises itself, and some error if its helpers raise.
    errors, listed = errors_raised_by(function), entries(doc, "Raises")
    if unlisted := sorted(name for name in errors - listed if re.fullmatch(r"[A-Z]\w+", name)):
        gaps.append(f"Raises: {', '.join(unlisted)}")
    elif not listed and (errors or any(map(errors_raised_by, functions_called_by(function)))):
        gaps.append("Raises")
    return gaps


def gaps_in_class(cls):
    """A constructor may be described in the class's docstring or in its own."""
    if not cls.__doc__ or cls.__doc__.startswith(f"{cls.__name__}("):  # A dataclass's default.
        return ["a docstring"]
    doc, constructor = inspect.cleandoc(cls.__doc__), vars(cls).get("__init__")
    body = syntax_of(cls).body
    if any(isinstance(each, ast.FunctionDef) and each.name == "__init__" for each in body):
        return gaps_in_function(
            constructor, f"{doc}\n{inspect.cleandoc(constructor.__doc__ or '')}"
        )
    # The fields of a record are its constructor's parameters. Each may have a docstring below it.
    described = entries(doc, "Args") | entries(doc, "Attributes")
    fields = [
        each.target.id
        for each, following in zip(body, [*body[1:], None], strict=True)
        if isinstance(each, ast.AnnAssign) and not isinstance(following, ast.Expr)
        if "ClassVar" not in ast.unparse(each.annotation)
    ]
    unlisted = [name for name in fields if name not in described and not name.startswith("_")]
    return [f"Args or Attributes: {', '.join(unlisted)}"] if unlisted else []


def public_methods(cls):
    """Leaves out a method that overrides another, as the overridden one's docstring applies."""
    for owner in filter(is_ours, cls.__mro__):
        for name, member in vars(owner).items():
            method = getattr(member, "__func__", member)
            is_private = name.startswith("_") and name != "__call__"
            if is_private or not inspect.isfunction(method) or not is_ours(method):
                continue
            # What the hook adds to torch's classes is not there to be overridden.
            bases = [each for each in owner.__mro__[1:] if name in vars(each)]
            if not any(is_ours(each) or not is_ours(vars(each)[name]) for each in bases):
                yield method


def public_callables():
    found = {}
    for package in (sy, fl, data, zoo, pysyft):
        for name in package.__all__:
            thing = getattr(package, name)
            if inspect.isclass(thing):
                found.update(dict.fromkeys([thing, *public_methods(thing)]))
            elif inspect.isfunction(inspect.unwrap(thing)):
                found[thing] = None
    return list(found)


def gaps_in(thing):
    if inspect.isclass(thing):
        return gaps_in_class(thing)
    return gaps_in_function(thing, inspect.cleandoc(thing.__doc__ or ""))


def test_each_public_callable_lists_its_arguments_result_and_errors():
    callables = public_callables()
    assert {sy.share, fl.Clients, fl.Clients.split, sy.SharedTensor.decrypt} <= set(callables)
    lacking = [
        f"{each.__module__}.{each.__qualname__} lacks {'; '.join(gaps)}"
        for each in callables
        if (gaps := gaps_in(each))
    ]
    assert not lacking, "\n".join(lacking)


def test_the_check_finds_each_kind_of_gap():
    def halve(number, *, exactly=False):
        """Halves a number.

        Args:
            number: What to halve.
            rounding: It has no such parameter.

        Raises:
            TypeError: It is not a number.
        """
        if exactly and number % 2:
            raise ValueError(number)
        return number // 2

    def check():
        """Raises through a helper."""
        require_tensor(None)

    assert gaps_in(halve) == [
        "Args: exactly",
        "the parameters that it lists: rounding",
        "Returns",
        "Raises: ValueError",
    ]
    assert gaps_in(check) == ["Raises"]
    assert gaps_in(calls) == ["a docstring"]
