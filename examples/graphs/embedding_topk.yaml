description: Looks up rows, normalises them, and finds the best four of a product of the halves.

inputs:
  ids: {shape: 64x16, dtype: int32, range: [0, 4096]}

parameters:
  table: 4096x256
  gamma: {shape: 256, range: [0.5, 1.5]}
  beta: 256

ops:
  - name: embedded
    op: Gather
    inputs: [table, ids]
    strategy: [[8, 1], [1, 1]]  # Each device holds an eighth of the table's rows.
  - name: normed
    op: LayerNorm
    inputs: [embedded, gamma, beta]
    attrs: {begin_norm_axis: -1, begin_params_axis: -1, epsilon: 1e-5}
    strategy: [[2, 1, 4], [4], [4]]  # The normalised axis is cut; only statistics travel.
  - name: halves
    op: Split
    inputs: [normed]
    outputs: [left, right]
    attrs: {axis: -1, output_num: 2}
  - name: scores
    op: Mul
    inputs: [left, right]
  - name: best
    op: TopK
    inputs: [scores]
    outputs: [values, indices]
    attrs: {k: 4}
    strategy: [[2, 1, 4]]  # So is this axis; each shard sends four candidates.

outputs: [values, indices]
