"""The parts of the benchmarks of a whole MoE block."""
