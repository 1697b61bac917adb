"""`dali-torch warm`."""

from __future__ import annotations

import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

import platformdirs

from dali_torch.cli.console import Result, counted, progress
from dali_torch.native.ahead import compile_lines, lines_by_module, resolve
from dali_torch.native.background import compile_now
from dali_torch.native.code_cache import CodeCache
from dali_torch.order.ranks import core_share

_MOST_PROCESSES = 8


def run() -> Result:
    began, work, left_out = time.perf_counter(), [], []
    if not (folder := CodeCache(compile_now).folder):
        raise OSError("No folder for compiled kernels can be written. Set NUMBA_CACHE_DIR to one, here and in jobs.")
    for module, lines in lines_by_module().items():
        try:
            import_module(f"dali_torch.{module}")
            work.append(lines)
        except ImportError:  # It needs an extra, such as pyarrow.
            left_out.append(module)
    count = sum(map(len, work))
    with ProcessPoolExecutor(min(core_share(), _MOST_PROCESSES)) as pool, progress("Compiling", count, "") as bar:
        for lines, _ in zip(work, pool.map(compile_lines, work), strict=True):
            bar.update(len(lines))
    for kernel, signature in (resolve(line) for lines in work for line in lines):
        if not kernel.is_stored(signature):
            raise OSError(f"Compiled kernels could not be saved in {CodeCache(kernel.py_func).folder}. Is it full?")
    compile_now()
    private = folder.is_relative_to(platformdirs.user_cache_path("numba"))
    place = folder.parents[1] if folder.name == "__pycache__" else folder.parent
    report = [f"{counted(count, 'kernel')} are compiled, under {place} ({time.perf_counter() - began:.0f} s)."]
    if left_out:
        report.append(f"Left out, since an extra that they need is not installed: {', '.join(left_out)}.")
    if private:
        report.append("Only this user's jobs look there. For others', set NUMBA_CACHE_DIR here and in those jobs.")
    return Result({"kernels": count, "folder": str(place), "left_out": left_out}, report)
