"""An entry of a mapping: the functions that together make one kernel, and the contract that follows from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from opgauge import contract as contracts
from opgauge.adapters.c import functions
from opgauge.adapters.c.functions import Argument, Elements, Function, Handle, Names, Number, Pointer
from opgauge.contract import Contract
from opgauge.spec.document import Node
from opgauge.spec.grammar import Expression, expression, integer
from opgauge.spec.model import Dims, Operation, Tensor

_OPTIONAL_KEYS = ("dtype", "when", "returns", "status", "lanes", "scratch", "create", "destroy", *contracts.KEYS)


@dataclass(frozen=True, eq=False)
class Entry:
    run: Function
    create: Sequence[Function] = ()
    destroy: Sequence[Function] = ()
    scratch: Mapping[str, Expression] = field(default_factory=dict)  # the bytes of each buffer
    lanes: int = 0  # if `run` is called in a loop: how many elements it takes each time
    looped: Sequence[str] = ()  # the arrays that this loop goes through
    when: Expression | None = None  # a condition on strides, which only the call itself shows
    contract: Contract = field(default_factory=Contract)

    @property
    def functions(self) -> list[Function]:
        return [*self.create, self.run, *self.destroy]

    @property
    def operands(self) -> list[Argument]:
        return [operand for function in self.functions for operand in function.operands]

    @property
    def is_one_call(self) -> bool:
        """Whether a single call with pointers and numbers does it all, so that no C has to be generated for it."""
        return not (self.create or self.destroy or self.lanes or self.run.returns)


def read_entry(op: Operation, node: Node) -> Entry:
    fields = node.fields(("symbol", "arguments"), _OPTIONAL_KEYS)
    arrays = [tensor.name for tensor in (*op.inputs, *op.outputs)]
    values = [*op.names, *(f"{name}_stride" for name in arrays)]
    scratch = fields["scratch"].named() if "scratch" in fields else {}
    for name in scratch.keys() & {*arrays, "handle"}:
        raise scratch[name].error("this name is taken; choose another for the scratch buffer")
    names = Names([tensor.name for tensor in op.inputs], [output.name for output in op.outputs], scratch, values)
    entry = Entry(
        run=functions.read_function(fields, names),
        create=functions.read_helpers(fields.get("create"), names),
        destroy=functions.read_helpers(fields.get("destroy"), names),
        scratch={name: expression(size, values) for name, size in scratch.items()},
        when=expression(fields["when"], values) if "when" in fields else None,
    )
    check_helpers([*entry.create, *entry.destroy])
    check_handle(entry.functions, makers=entry.create)
    entry = _with_loop(op, entry, fields.get("lanes"))
    entry = replace(entry, contract=_contract(op, entry, node))
    _check_outputs(op, entry, fields["arguments"])
    return entry


def check_helpers(helpers: Sequence[Function]) -> None:
    for function in helpers:
        if any(isinstance(operand, Elements) for operand in function.operands):
            raise function.node.error("only the kernel's own symbol can take or return elements by value")


def check_handle(in_order: Sequence[Function], makers: Sequence[Function]) -> None:
    """One of the `makers` sets the handle before any other function uses it."""
    for function in in_order:
        if function in makers and function.makes_handle:
            return
        if any(isinstance(operand, Handle) for operand in function.operands):
            hint = "a function under `create` must first take `address_of handle`, or have `returns: handle`"
            raise function.node.error(f"{function.symbol} has no handle to use; {hint}")


def _with_loop(op: Operation, entry: Entry, lanes: Node | None) -> Entry:
    """A function that takes elements by value, or says how many it takes, is called again and again."""
    run = entry.run
    if not lanes and not any(isinstance(argument, Elements) for argument in run.arguments):
        return entry
    by_value = [operand for operand in run.operands if isinstance(operand, Elements)]
    counts = {operand.type.lanes for operand in by_value} | ({integer(lanes, least=1)} if lanes else set())
    if len(counts) > 1:
        raise run.node.error(f"{run.symbol} must take and give the same number of elements, not {sorted(counts)}")
    tensors = {tensor.name: tensor for tensor in (*op.inputs, *op.outputs)}
    passed = [operand.name for operand in run.operands if isinstance(operand, Pointer | Elements)]
    needed = [*(operand.name for operand in by_value), *(o.name for o in op.outputs if o.name in passed)]
    shape = tensors[needed[0]].shape_text if needed else op.outputs[0].shape_text
    for name in needed:
        if tensors[name].shape_text != shape:
            shapes = f"{needed[0]} is {shape} and {name} is {tensors[name].shape_text}"
            raise run.node.error(f"{run.symbol} can't be called element by element, since {shapes}")
    looped = [name for name, tensor in tensors.items() if name in passed and tensor.shape_text == shape]
    if not looped:
        raise run.node.error(f"{run.symbol} is given no array of the shape {shape} to go through")
    return replace(entry, lanes=counts.pop(), looped=looped)


def _contract(op: Operation, entry: Entry, node: Node) -> Contract:
    """C sees only pointers, so it gets the layouts and the dtypes that its arguments tell it about."""
    can_refuse = any("invalid" in (function.status or {}).values() for function in entry.functions)
    declared = contracts.read_contract(node.mapping(), node.place, validates=can_refuse)
    declared.check(op)
    when = entry.when
    told = {name for operand in entry.operands if isinstance(operand, Number) for name in operand.value.names}
    named = {name for condition in (*declared.conditions, *filter(None, [when])) for name in condition.names}
    conditions = [
        *_dtype_conditions(op, entry, node, is_told=bool((told | named) & {*op.dtypes})),
        *declared.where,
        *([when.text] if when and {*when.names} <= {*op.names} else []),
        *_size_conditions(op, entry),
    ]
    strided = [tensor.name for tensor in (*op.inputs, *op.outputs) if f"{tensor.name}_stride" in told]
    return replace(
        declared,
        where=conditions,
        layouts="contiguous",
        row_strides=() if declared.layouts == "contiguous" or entry.lanes else strided,
        mixed_dtypes=all(tensor.name in told | named for tensor in op.inputs if tensor.also),
    )


def _dtype_conditions(op: Operation, entry: Entry, node: Node, is_told: bool) -> list[str]:
    variables = list(op.dtypes)[:1]
    of_cases = [tensor.name for tensor in (*op.inputs, *op.outputs) if tensor.dtype in variables]
    implied = [o.type.dtype for o in entry.run.operands if isinstance(o, Elements) and o.name in of_cases]
    if given := node.mapping().get("dtype"):
        dtypes = [item.choice("dtype", op.case_dtypes) for item in given.items()]
    elif implied and implied[0] in op.case_dtypes:
        dtypes = implied[:1]
    elif len(op.case_dtypes) > 1 and not is_told:
        raise node.error(f"say which dtype {entry.run.symbol} takes: {', '.join(op.case_dtypes)}")
    else:
        return []
    return [f"{variable} in {dtypes}" for variable in variables]


def _size_conditions(op: Operation, entry: Entry) -> list[str]:
    """Vectors must come out even, and a single returned value must be the whole of its output."""
    tensors = {tensor.name: tensor for tensor in (*op.inputs, *op.outputs)}
    if entry.lanes > 1:
        return [f"{' * '.join(_sizes(tensors[entry.looped[0]])) or 1} % {entry.lanes} == 0"]
    if not entry.lanes and isinstance(returned := entry.run.returns, Elements):
        sizes = _sizes(tensors[returned.name])
        if returned.type.lanes == 1:
            return [f"{size} == 1" for size in sizes]
        return [f"{' * '.join(sizes) or 1} == {returned.type.lanes}"]
    return []


def _sizes(tensor: Tensor) -> list[str]:
    """Expressions whose product is its number of elements."""
    return [f"product({s.formula or s.name})" if isinstance(s, Dims) else f"({s})" for s in tensor.shape]


def _check_outputs(op: Operation, entry: Entry, arguments: Node) -> None:
    given = entry.contract.output_names(op)
    passed = {operand.name for operand in entry.operands if isinstance(operand, Pointer | Elements)}
    for name in given:
        if name not in passed and name not in entry.contract.in_place:
            raise arguments.error(f"the output {name} is not among them; `outputs` can name fewer")
    for output in op.outputs:
        if output.name in passed and output.name not in given:
            raise arguments.error(f"{output.name} is among them, but not among the `outputs`")
