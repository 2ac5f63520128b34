"""The operator graph: its IR, def-use index, patterns, verifier and analyses."""

from .ir import Block, ControlFlowKind, ControlFlowNode, Graph, Node, Slot, Value
