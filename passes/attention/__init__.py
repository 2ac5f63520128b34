"""Finds attention in a graph, and replaces it by ops that never materialize the scores.

`matching` follows the users of a matmul's scores. `term_builder` expresses each exit value as a
term, `polynomials` normalizes it, and `proofs` decides whether it is the attention output or a
gradient. `bands` derives the mask, and `replacement` builds the new ops.
"""
