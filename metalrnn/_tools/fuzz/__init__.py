"""The fuzzer behind `metalrnn fuzz`. Private; docs/fuzzing.md describes it.

What a case is: case, casefile, schema and founding; its arrays: arrays and arguments.
Tensor programs: operations; what they should give: model and shapes.
Drawing cases: stream, draw, draw_program, builder and dice.
What is fuzzed: targets, torch_network and options.
Judging a case: checker, check_recurrent, check_program, reference and compare.
The search: runner; with the checker in a child process: worker.
A finding: shrink, simpler and report; as a program: script, script_calls and spelling.
"""
