"""The fuzzer behind `metalrnn fuzz`. Private; docs/fuzzing.md describes it.

case, casefile     what a case is, and its stored form
arrays, arguments  the arrays that a case stands for
draw, draw_*       Hypothesis strategies for cases
targets, torch_*   one interface over whatever is being fuzzed
checker, check_*   run a case on a target and judge it, with `compare`
worker             the same in a child process, which may crash or hang
runner, shrink     the search, and the reduction of what it finds
script             a finding as a standalone program
"""
