"""Times dali_torch and its peers on the same jobs, interleaved, on two cores (Linux only).

    DALI_TORCH_TEST_DATA=FOLDER python -m benchmarks [JOB or group ...]

The first run installs the peers under `.peers/` and writes the data under `out/bench/`. Every measurement is a fresh
process, and nothing else runs beside it: see `benchmarks.trial` for what the clock covers. The first round tries each
peer's plausible settings, and later rounds use the best; ours has its defaults. The notes in the table say where a
peer does less than the job. The jobs are in `benchmarks.jobs` and `benchmarks.suites`.

`python -m benchmarks.report FILE ...` prints the tables again from `--json` files.
"""

import argparse
import json
import os
import sys
from importlib import import_module
from pathlib import Path

from benchmarks import report
from benchmarks.environments import UnavailableError
from benchmarks.jobs import SCRATCH, Job
from benchmarks.runner import Result, Runner
from benchmarks.suites import CONTENDERS, GROUPS, JOBS

CORES = 2


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", default=["headline"], help='jobs, groups or "all" (default: headline)')
    parser.add_argument("--rounds", type=int, help="measurements of each contender (default: 3)")
    parser.add_argument("--only", type=lambda names: names.split(","), metavar="CONTENDER,...", help='such as "ours"')
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every trial there")
    parser.add_argument("--list", action="store_true", help="show the jobs and their contenders")
    parser.add_argument("--smoke", action="store_true", help="only check that everything runs, on tiny data")
    options = parser.parse_args()
    if unknown := {*options.jobs} - {*JOBS, *GROUPS, "all"} | {*(options.only or ())} - {*CONTENDERS}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}; try --list")
    return options


def contenders(job: Job, only: list[str] | None) -> list[str]:
    """With `only`, "ours" stands for the job's first interface of ours."""
    names = f"{job.ours} {job.peers}".split()
    return [name for name in names if only is None or name in only or ("ours" in only and name == names[0])]


def run(runner: Runner, job: Job, names: list[str]) -> list[Result]:
    if not job.data.complete.exists():
        import_module(job.data.writer).make(job.data)
    try:
        with job.serving() as (environment, counters):
            return runner.run(job, names, environment, counters)
    except UnavailableError as error:
        return [Result(name, error=str(error)) for name in names]


def main() -> int:
    options = arguments()
    if options.list:
        for group, jobs in GROUPS.items():
            print(group, *(f"  {job.name:24}{', '.join(contenders(job, None))}" for job in jobs), sep="\n")
        return 0
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    SCRATCH.mkdir(parents=True, exist_ok=True)
    selections = {name: [job] for name, job in JOBS.items()} | GROUPS | {"all": JOBS.values()}
    results: report.Results = {}
    with Runner(options.rounds or (1 if options.smoke else 3), options.smoke) as runner:
        for job in dict.fromkeys(job for name in options.jobs for job in selections[name]):
            if names := contenders(job, options.only):
                results[job.name] = run(runner, job.tiny() if options.smoke else job, names)
                if options.json:  # after every job, so that an interrupted run keeps what it has
                    options.json.write_text(json.dumps(report.as_json(results), indent=1) + "\n")
    print(report.markdown(results, [report.machine()]))
    return int(any(result.ours and result.error for rows in results.values() for result in rows))


if __name__ == "__main__":
    sys.exit(main())
