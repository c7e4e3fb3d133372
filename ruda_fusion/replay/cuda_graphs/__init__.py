"""Run a compiled recording as CUDA graphs."""
