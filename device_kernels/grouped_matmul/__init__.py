"""Applies a function of a row and its expert's weights to unsorted rows.

`body` defines that function. `batches` runs it on one device: on a fixed number of rows of all
experts at once, and then in tiles on the overflow rows. `dispatch` sends rows to their experts'
devices and back. `capacities` sizes the buffers, and `work_counts` counts FLOPs and bytes.
"""
