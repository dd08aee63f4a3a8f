"""The fuzzer behind `metalrnn fuzz`. Private; docs/fuzzing.md describes it.

What a case is: case, cells, casefile, schema and known_faults; its arrays: arrays and arguments.
Tensor programs: operations; what they should give: model and shapes.
Drawing cases: stream, draw, extremes, draw_program, builder and sampler.
What is fuzzed: protocol, targets, array_module, torch_module, torch_modes and options.
Judging a case: checker, check_recurrent, check_program, reference and compare.
The search: runner; with the checker in a child process: worker.
A finding: shrink, simpler and report; as a Python script: script, script_calls and spelling.
"""
