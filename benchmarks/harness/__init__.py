"""The parts that the benchmarks are built from."""
