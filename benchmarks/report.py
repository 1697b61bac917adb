"""Results as Markdown and as JSON. `python -m benchmarks.report RESULTS.json ...` prints saved ones again."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from benchmarks.environments import ROOT
from benchmarks.jobs import INTERFACES, Job
from benchmarks.runner import Result, fastest_peer
from benchmarks.suites import GROUPS, JOBS

Results = dict[str, list[Result]]
Machine = dict[str, Any]
Row = dict[str, str]  # cells by their heading


def machine() -> Machine:
    models = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    return {
        "cpu": models[0].split(": ")[1] if models else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30),
        "system": platform.platform(),
        "python": platform.python_version(),
        "commit": commit.stdout.strip(),
    }


def ratio(ours: Result, other: Result | None) -> float | None:
    """Our speed over another contender's, where both were measured."""
    return ours.rate / other.rate if other and other is not ours and ours.ours and not ours.error else None


def times(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def speed(result: Result | None, *remarks: str) -> str:
    if result is None or result.error:
        return "failed" if result else ""
    remark = ", ".join(filter(None, remarks))
    return f"{result.rate:,.0f}" + f" ({remark})" * bool(remark)


def named_speed(peer: Result | None) -> str:
    return speed(peer, peer.contender, peer.shortcut) if peer else ""


def rivals(results: list[Result]) -> tuple[Result | None, Result | None]:
    """The fastest peer and, if that takes a shortcut, the fastest that takes none."""
    fastest = fastest_peer(results)
    return fastest, fastest_peer(results, same_work=True) if fastest and fastest.shortcut else None


def s3_note(trials: list[dict[str, Any]], cores: int) -> list[str]:
    """What the server did while the clock ran, and the rate had it not taken its share of our cores."""
    if not sum(trial.get("gets", 0) for trial in trials):
        return []
    total = {name: sum(trial[name] for trial in trials) for name in ("gets", "bytes", "server_cpu", "samples")}
    allowed = statistics.median(t["samples"] / (t["seconds"] - t["server_cpu"] / cores) for t in trials)
    return [
        f"{total['gets'] / max(total['bytes'], 1) * 1e6:.2f} GETs a MB",
        f"{total['bytes'] / total['samples'] / 1e3:.0f} kB fetched a sample",
        f"{allowed:,.0f} a second with the server's {total['server_cpu']:.1f} CPU seconds allowed for",
    ]


def detail_row(job: str, result: Result, results: list[Result], cores: int) -> list[str]:
    if result.error:
        return [job, result.contender, "", "", "", "", result.error]
    rates = [trial["rate"] for trial in result.trials]
    return [
        job,
        result.contender,
        f"{result.rate:,.0f}",
        f"{min(rates):,.0f} to {max(rates):,.0f} ({len(rates)})",
        times(ratio(results[0], result)),
        ", ".join(f"{name}={value}" for name, value in result.settings.items()),
        "; ".join([*result.trials[0]["notes"], *s3_note(result.trials, cores)]),
    ]


def summary_row(job: Job, results: list[Result]) -> Row:
    ours, (fastest, same) = results[0], rivals(results)
    return {
        "Job": f"`{job.name}`",
        "What": job.what,
        "Ours": speed(ours) if ours.ours else "",
        "Fastest peer": named_speed(fastest),
        "Ratio": times(ratio(ours, fastest)),
        "Fastest on the same work": named_speed(same),
        "Ratio to that": times(ratio(ours, same)),
    }


def grid_row(job: Job, results: list[Result]) -> Row:
    """Each interface has its rate, and its ratios to the peers in the order of their columns."""
    peers = fastest, same = rivals(results)
    cells = {r.contender: speed(r, *(times(ratio(r, peer)) for peer in peers)) for r in results}
    return {
        "Job": f"`{job.name}`",
        "Source": job.what,
        **{heading: cells.get(name, "") for name, heading in INTERFACES.items()},
        "Fastest peer": named_speed(fastest),
        "Fastest on the same work": named_speed(same),
    }


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "/") for cell in line) + " |" for line in lines)


def group_tables(jobs: Results) -> Iterable[str]:
    """A table for each group that was run, without its empty columns."""
    for group, members in GROUPS.items():
        row_of = grid_row if group == "grid" else summary_row
        if rows := [row_of(job, jobs[job.name]) for job in members if job.name in jobs]:
            header = [heading for heading in rows[0] if any(row[heading] for row in rows)]
            yield f"Group `{group}`:"
            yield table(header, [[row[heading] for heading in header] for row in rows])


def markdown(jobs: Results, machines: list[Machine]) -> str:
    cores = machines[-1]["cores"]
    details = [detail_row(job, result, results, cores) for job, results in jobs.items() for result in results]
    versions = sorted({result.version for results in jobs.values() for result in results if result.version})
    hardware = "{cores} cores of {cpu}, {memory_gib} GiB, {system}, Python {python}, commit {commit}"
    places = "; and on ".join(dict.fromkeys(hardware.format(**one) for one in machines))
    return "\n\n".join(
        [
            table(["Job", "Contender", "Samples/s", "Range (trials)", "Our ratio", "Settings", "Notes"], details),
            *group_tables(jobs),
            f"Medians of samples a second, on {places}. {'; '.join(versions)}.",
        ]
    )


def as_json(jobs: Results) -> dict[str, Any]:
    def ratios(ours: Result, results: list[Result]) -> dict[str, float | None]:
        return {
            "ratio": ratio(ours, fastest_peer(results)),
            "same_work_ratio": ratio(ours, fastest_peer(results, same_work=True)),
        }

    def entry(results: list[Result]) -> dict[str, Any]:
        contenders = [asdict(r) | {"median": None if r.error else r.rate} | ratios(r, results) for r in results]
        return ratios(results[0], results) | {"contenders": contenders}

    return {"machine": machine(), "jobs": {job: entry(results) for job, results in jobs.items()}}


def load(paths: Iterable[str]) -> tuple[Results, list[Machine]]:
    """A job in a later file replaces that in an earlier one."""
    files = [json.loads(Path(path).read_text()) for path in paths]
    saved = {name: job["contenders"] for file in files for name, job in file["jobs"].items()}
    if unknown := saved.keys() - JOBS.keys():
        print(f"left out, as there is no such job: {', '.join(sorted(unknown))}", file=sys.stderr)
    jobs = {
        name: [Result(**{field.name: one[field.name] for field in fields(Result)}) for one in saved[name]]
        for name in JOBS
        if name in saved
    }
    return jobs, [file["machine"] for file in files]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", help=load.__doc__)
    print(markdown(*load(parser.parse_args().files)))
