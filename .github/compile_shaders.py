"""Compiles every shader variant with Apple's compiler. Needs macOS with Xcode, but no GPU."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx

from metalrnn.backend.gpu import catalog
from metalrnn.mlx._emulator import text_of

# metalcompute asks for MSL 2.3, and torch.mps.compile_shader for the newest that the system has.
LANGUAGES = {"MSL 2.3": ["-std=macos-metal2.3", "-ffast-math"], "the newest MSL": []}
# So does MLX, from MSL 3.1 on. Its own prelude comes first.
MLX_FLAGS = ["-fno-fast-math", "-I", str(Path(mx.__file__).with_name("include"))]
MLX_LANGUAGES = {"MSL 3.1": ["-std=metal3.1", *MLX_FLAGS], "the newest MSL": MLX_FLAGS}
MLX_PRELUDE = '#include "mlx/backend/metal/kernels/utils.h"\n'


def compiles(job: tuple[str, str, list[str]]) -> bool:
    title, source, flags = job
    command = [
        "xcrun",
        "-sdk",
        "macosx",
        "metal",
        *flags,
        "-x",
        "metal",
        "-c",
        "-",
        "-o",
        os.devnull,
    ]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    if done.returncode != 0:
        print(f"{title}:\n{done.stderr}")
    return done.returncode == 0


if __name__ == "__main__":
    jobs = [
        (f"{shader.name} as {language}", shader.source(), flags)
        for shader in catalog.variants()
        for language, flags in LANGUAGES.items()
    ]
    jobs += [
        (f"{shader.name} for MLX as {language}", MLX_PRELUDE + text_of(shader), flags)
        for shader in catalog.pure_variants()
        for language, flags in MLX_LANGUAGES.items()
    ]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        results = list(threads.map(compiles, jobs))
    print(f"{sum(results)} of {len(results)} compiles succeeded")
    sys.exit(0 if all(results) else 1)
