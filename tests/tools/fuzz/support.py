import warnings

from metalrnn._tools.fuzz.checker import Checker
from metalrnn._tools.fuzz.script import reproduction
from metalrnn._tools.fuzz.worker import TIMEOUT, Target


class InProcess(Checker):
    """A `Worker` without the cost of a child process, for targets that neither crash nor hang."""

    timeout = TIMEOUT

    def __init__(self, source=None, device="cpu"):
        self.target = Target(device, source)
        super().__init__(self.target)

    def reset(self):
        pass


def planted(name):
    return InProcess(f"tests.tools.fuzz.planted:{name}")


def script_of(worker, finding):
    return reproduction(finding, worker.target, worker.abilities, worker.interface())


def run_script(script):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "dropout.*num_layers")
        warnings.filterwarnings("ignore", ".*torch.jit.*deprecated")
        exec(compile(script, "reproduction", "exec"), {})
