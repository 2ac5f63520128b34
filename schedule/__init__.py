"""The per-device program: lowering, instruction order, memory profile and simulation."""
