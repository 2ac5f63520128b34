"""Running a pipeline: a compiled program for each task, and sends between the stages."""
