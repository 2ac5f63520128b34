"""A graph as text, for debugging."""

from collections.abc import Iterator, Sequence

from .ir import Block, Graph, Node, Value


def format_graph(graph: Graph) -> str:
    """One line per op, with the blocks of control-flow ops indented below them."""
    indices: dict[Value, int] = {}

    def format_values(values: Sequence[Value], with_types: bool = False) -> str:
        names = (
            f"%{indices.setdefault(x, len(indices))}" if x.producer else "const" for x in values
        )
        return ", ".join(
            f"{name}: {x.type}" if with_types else name for name, x in zip(names, values)
        )

    def format_block(block: Block, indent: str) -> Iterator[str]:
        yield f"{indent}block({format_values(block.arguments, True)}) x {block.iteration_count:g}"
        for op in block.ops:
            is_node = isinstance(op, Node)
            name = op.op.name if is_node else op.kind.name.lower()
            operands = format_values(op.inputs if is_node else [slot.operand for slot in op.inputs])
            yield f"{indent}  {format_values(op.outputs, True)} = {name}({operands})  # {op.source}"
            for inner in () if is_node else op.blocks:
                yield from format_block(inner, indent + "    ")
        yield f"{indent}  return {format_values([slot.operand for slot in block.results])}"

    return "\n".join(format_block(graph.body, ""))
