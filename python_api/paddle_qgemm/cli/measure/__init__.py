"""What `paddle-qgemm bench` shares with the benchmarks in the source tree."""
