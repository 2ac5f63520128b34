description: A click model. The tables are split by rows, and the planner places the dense layers.

inputs:
  ids: {shape: 256x16, dtype: int32, range: [0, 8192]}
  clicked: {shape: 256x1, range: [0, 1]}

parameters:
  wide_table: 8192x1
  deep_table: 8192x16
  w1: 256x128
  b1: 128
  w2: 128x1

ops:
  - {name: wide_rows, op: Gather, inputs: [wide_table, ids], strategy: [[8, 1], [1, 1]]}
  - {name: wide, op: ReduceSum, inputs: [wide_rows], attrs: {axis: 1}}

  - {name: deep_rows, op: Gather, inputs: [deep_table, ids], strategy: [[4, 1], [2, 1]]}
  - {name: features, op: Reshape, inputs: [deep_rows], attrs: {shape: [256, 256]}}
  - {name: product, op: MatMul, inputs: [features, w1]}
  - {name: biased, op: BiasAdd, inputs: [product, b1]}
  - {name: hidden, op: ReLU, inputs: [biased]}
  - {name: deep, op: MatMul, inputs: [hidden, w2]}

  - {name: logits, op: Add, inputs: [wide, deep]}
  - {name: losses, op: SigmoidCrossEntropyWithLogits, inputs: [logits, clicked]}
  - {name: loss, op: ReduceMean, inputs: [losses]}

outputs: [loss, logits]
