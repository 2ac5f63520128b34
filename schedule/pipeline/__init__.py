"""A pipeline's schedule: each stage's task order, memory and timeline."""
