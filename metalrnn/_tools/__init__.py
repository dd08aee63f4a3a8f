"""The tools behind the `metalrnn` command: the fuzzer, the benchmarks, the demo and the doctor."""
