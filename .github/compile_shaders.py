"""Compiles every shader variant with Apple's compiler. Needs macOS with Xcode, but no GPU."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from metalrnn.backend.gpu import catalog
from metalrnn.shaders import Shader

# metalcompute asks for MSL 2.3, and torch.mps.compile_shader for the newest that the system has.
LANGUAGES = {"MSL 2.3": ["-std=macos-metal2.3", "-ffast-math"], "the newest MSL": []}


def compiles(job: tuple[Shader, str]) -> bool:
    shader, language = job
    command = ["xcrun", "-sdk", "macosx", "metal", *LANGUAGES[language]]
    command += ["-x", "metal", "-c", "-", "-o", os.devnull]
    done = subprocess.run(command, input=shader.source(), capture_output=True, text=True)
    if done.returncode != 0:
        print(f"{shader.name} as {language}:\n{done.stderr}")
    return done.returncode == 0


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        results = list(threads.map(compiles, product(catalog.variants(), LANGUAGES)))
    print(f"{sum(results)} of {len(results)} compiles succeeded")
    sys.exit(0 if all(results) else 1)
