"""Makes up commands from a source of choices: well typed, often nearly right, and hostile."""

import functools
import math

import msgspec
import torch
from msgspec import inspect

from hushtorch.errors import UnsupportedError
from hushtorch.policy.messages import CONSENT, ApprovalRequest, OwnersQuery
from hushtorch.protocols import Lookup, Multiply
from hushtorch.protocols.bitwise import Bitwise
from hushtorch.runtime.aten import allowed
from hushtorch.runtime.aten.specs import DTYPES, Spec
from hushtorch.runtime.aten.templates import CallTemplate, Constant, Items, Operand
from hushtorch.runtime.transport import messages
from hushtorch.runtime.transport.frames import Frame, holds_ring_values
from hushtorch.runtime.transport.messages import Ref, Roles

NAMES = ("dealer", "north", "south")
ROLES = Roles(("north", "south"), "dealer")
GROUP, SHAPE, STRIDES = 1, (2, 2), (2, 1)
IDS = (-1, -2, 1, 2, 3, 4, 5, 6)
INTEGERS = (1, 0, 2, -1, 3, 4, -2, 7, 64, 2**62, 2**63 - 1, -(2**63))
FLOATS = (1.0, 0.0, 0.5, -1.0, 1e300, math.inf, math.nan)
COMMON_OPS = (
    "add.Tensor add_.Tensor add.out mul.Tensor div.Tensor_mode mm.default gt.Scalar clone.default "
    "copy_.default _to_copy.default sum.default t.default view.default as_strided.default "
    "select.int index_select.default gather.default scatter_.src masked_fill_.Scalar cat.default "
    "nonzero.default _local_scalar_dense.default equal.default set_.source_Tensor resize_.default "
    "empty_like.default bernoulli.default linalg_cholesky_ex.default from_file.default"
)
_ID_FIELDS = {"id", "ids", "new_ids", "inputs", "outputs", "output", "frees", "source", "tensors"}
_CONSTANTS = {"dtype": [*DTYPES], "layout": ["strided"], "memory_format": ["channels_last"]}
_WORDS = ["sum", "mean", "none", "amax", "prod", "floor", "L", "reduced", "tanh", "left", ""]
_type_info = functools.cache(inspect.type_info)


def named_ops(names):
    pairs = (each.split(".") for each in names.split())
    return [getattr(getattr(torch.ops.aten, name), overload) for name, overload in pairs]


def allowed_ops():
    found = []
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        try:
            found.append(allowed.find_op(packet, overload or "default"))
        except UnsupportedError:
            continue
    return found


class CommandGenerator:
    """`pick(n)` gives a number below n. The first choice of each is the most ordinary."""

    def __init__(self, pick, ops=None):
        self.pick, self.ops = pick, ops or named_ops(COMMON_OPS)

    def one_of(self, options):
        return options[self.pick(len(options))]

    def rarely(self):
        return self.pick(8) == 7

    def integer(self):
        return self.one_of(INTEGERS if self.rarely() else INTEGERS[:4])

    def several(self, make):
        return [make() for _ in range(self.one_of((1, 1, 2, 2, 1, 2, 0, 3)))]

    def tensor(self, shape=SHAPE, dtype=torch.int64):
        if self.rarely():
            shape = [self.pick(4) for _ in range(self.pick(6))]
        if self.rarely():
            dtype = self.one_of([*DTYPES.values()])
        numbers = [self.integer() for _ in range(3)]
        values = torch.tensor(numbers).repeat(math.prod(shape))[: math.prod(shape)]
        return values.to(dtype).view(shape)

    def frame(self, step):
        """As a worker would get it, with the workers that do."""
        kind = self.one_of([*messages.Command.__args__, *[messages.Call, messages.Run] * 5])
        command = msgspec.structs.replace(self.value(_type_info(kind)), step=step)
        if isinstance(command, messages.Run) and not self.rarely():
            steps = (0, step, step - 1) if isinstance(command.primitive, Multiply) else ()
            openings = tuple(self.one_of(steps) for _ in command.inputs if steps)
            command = msgspec.structs.replace(command, openings=openings)
        count = len(command.specs) if kind is messages.Store else self.one_of((0, 0, 1, 0, 2))
        tensors = [self.tensor() for _ in range(count)]
        if holds_ring_values(command):
            tensors = [each.long() for each in tensors]
        everyone = not self.rarely()
        return Frame(command, tensors), [name for name in NAMES if everyone or self.pick(2)]

    def value(self, kind, field=""):
        match kind:
            case inspect.StructType():
                return self._struct(kind)
            case inspect.UnionType() if {*map(type, kind.types)} == _WORKER_ID:
                return self.one_of([*NAMES, "north", "me", "nobody", 0])
            case inspect.UnionType():
                return self.value(self.one_of(kind.types), field)
            case inspect.VarTupleType() if field == "shape" and not self.rarely():
                return SHAPE
            case inspect.TupleType():
                return tuple(self.value(each, field) for each in kind.item_types)
            case inspect.CollectionType():
                return tuple(self.several(lambda: self.value(kind.item_type, field)))
            case inspect.IntType() if field == "group" and not self.rarely():
                return GROUP
            case inspect.IntType() if field == "chance":  # No other can be built.
                return self.one_of([0, 1, 1 << 62])
            case inspect.IntType():
                return self.one_of(IDS) if field in _ID_FIELDS | {"program"} else self.integer()
            case inspect.StrType():
                return self.one_of({"dtype": [*DTYPES], "owners": NAMES}.get(field, _WORDS))
            case inspect.BytesType():
                return msgspec.msgpack.encode(self.template(self.one_of(self.ops), lambda name: 0))
            case inspect.FloatType():
                return self.one_of(FLOATS)
            case inspect.BoolType():
                return bool(self.pick(2))
            case inspect.LiteralType():
                return self.one_of(kind.values)
        return None

    def template(self, op, operand, results=None):
        """`operand(name)` gives the place of a tensor for the argument of that name."""
        args, kwargs = [], {}
        for argument in op._schema.arguments:
            if argument.has_default_value() and argument.kwarg_only and not self.rarely():
                continue
            item = self._argument(argument.type, argument, operand)
            if argument.kwarg_only:
                kwargs[argument.name] = item
            else:
                args.append(item)
        name, overload = op.__name__.split(".")
        return CallTemplate(name, overload, args, kwargs, "float32", [0] * self.rarely(), results)

    def _struct(self, kind):
        if kind.cls is Roles and not self.rarely():
            return ROLES
        if kind.cls is Ref and not self.rarely():
            return Ref(self.one_of(IDS[4:]), SHAPE, STRIDES, 0)
        if kind.cls is Spec and not self.rarely():
            return self._usual_spec()
        if kind.cls is messages.RpcRequest:
            body = msgspec.msgpack.encode(self.value(_type_info(OwnersQuery | ApprovalRequest)))
            return messages.RpcRequest(0, "" if self.rarely() else CONSENT, body)
        fields = {each.name: self.value(each.type, each.name) for each in kind.fields}
        if kind.cls in (messages.Call, messages.SyncCall) and not self.rarely():
            op, inputs = self.one_of(self.ops), []
            writes = op._schema.is_mutable

            def operand(name):
                inputs.append(self.one_of(IDS))
                return len(inputs) - 1

            template = self.template(op, operand, [] if writes else [self._usual_spec()])
            fields |= {"template": msgspec.msgpack.encode(template), "inputs": inputs}
            if kind.cls is messages.Call:
                fields |= {"outputs": [] if writes else [self.one_of(IDS)], "frees": []}
        if kind.cls is messages.Run and not self.rarely():
            fields |= {"preprocessed": None, "kept": ()}
        if kind.cls is Bitwise:
            fields["is_signed"] |= fields["width"] == 64
        if kind.cls is Lookup:  # One that is malformed cannot even be built.
            fields["table"] = bytes(range(256)) * self.one_of([8, 12])
            fields["width"] = self.one_of([0, 17, 56])
            fields |= {} if fields["edges"] == 2 else {"above": 0, "is_ramp": False}
        return kind.cls(**fields)

    def _usual_spec(self):
        return Spec(self.one_of(["float32", "int64"]), SHAPE, STRIDES)

    def _argument(self, kind, argument, operand):
        match kind.kind():
            case "OptionalType":
                inner = kind.getElementType()
                return self._argument(inner, argument, operand) if self.pick(2) else None
            case "ListType":
                make = functools.partial(self._argument, kind.getElementType(), argument, operand)
                is_fixed = argument.N and not self.rarely()
                return Items(
                    [make() for _ in range(argument.N)] if is_fixed else self.several(make)
                )
            case "TensorType":
                return Operand(operand(argument.name))
            case "IntType" | "SymIntType" if argument.name in _CONSTANTS:
                return Constant(self.one_of(_CONSTANTS[argument.name]))
            case "IntType" | "SymIntType":
                return self.integer()
            case "NumberType":
                return self.integer() if self.pick(2) else self.one_of(FLOATS)
            case "FloatType":
                return self.one_of(FLOATS)
            case "BoolType":
                return bool(self.pick(2))
            case "StringType":
                return self.one_of(_WORDS)
        return None


_WORKER_ID = {inspect.StrType, inspect.IntType}
