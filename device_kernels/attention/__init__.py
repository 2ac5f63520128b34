"""Attention kernels that do not materialize the scores.

Queries are [..., query, head, group, head_dim], and keys and values [..., key, head, head_dim]: a
group of queries shares one head's keys. Side inputs, such as a bias or a mask, have the scores'
shape [..., head, group, query, key], with size 1 in broadcast dimensions.
"""
