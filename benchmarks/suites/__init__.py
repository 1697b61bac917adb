"""All jobs and contenders. Each module here adds its `GROUPS` and `CONTENDERS`, and like `jobs` has no dependencies."""

from importlib import import_module
from pkgutil import iter_modules

from benchmarks import jobs

_SUITES = [jobs, *(import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))]
GROUPS = {name: group for suite in _SUITES for name, group in suite.GROUPS.items()}
CONTENDERS = {name: contender for suite in _SUITES for name, contender in suite.CONTENDERS.items()}
JOBS = {job.name: job for group in GROUPS.values() for job in group}
