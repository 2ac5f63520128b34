"""Finds dropless mixtures of experts (MoE), and eliminates their sort.

A sorted tensor is `u[order]` for some `u` in token order, and a row-wise op commutes with that
gather. `unsorting` builds each `u`. `permutations` recognizes the gathers and scatters that enter
or leave the sorted order, and `counts` proves that a ragged matmul's groups are the sort's keys.
`stages` then fuses the matmuls and the ops between them, so that each row is sent once each way.
"""
