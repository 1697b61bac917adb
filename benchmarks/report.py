"""Results as Markdown and as JSON."""

import os
import platform
import statistics
import subprocess
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.environments import ROOT
from benchmarks.runner import Result, fastest_peer

Results = dict[str, list[Result]]


def machine() -> dict[str, Any]:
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


def ratio(results: list[Result], other: Result | None) -> float | None:
    """Our speed over another contender's, where both were measured."""
    ours = results[0]
    return ours.rate / other.rate if other and other is not ours and ours.ours and not ours.error else None


def times(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def s3_note(trials: list[dict[str, Any]]) -> list[str]:
    """What the server did while the clock ran, and the rate had it not taken its share of our cores."""
    if not sum(trial.get("gets", 0) for trial in trials):
        return []
    total = {name: sum(trial[name] for trial in trials) for name in ("gets", "bytes", "server_cpu", "samples")}
    cores = len(os.sched_getaffinity(0))
    allowed = statistics.median(t["samples"] / (t["seconds"] - t["server_cpu"] / cores) for t in trials)
    return [
        f"{total['gets'] / max(total['bytes'], 1) * 1e6:.2f} GETs a MB",
        f"{total['bytes'] / total['samples'] / 1e3:.0f} kB fetched a sample",
        f"{allowed:,.0f} a second with the server's {total['server_cpu']:.1f} CPU seconds allowed for",
    ]


def summary_row(job: str, results: list[Result]) -> list[str]:
    ours, peer = results[0], fastest_peer(results)
    return [
        job,
        "" if not ours.ours else "failed" if ours.error else f"{ours.rate:,.0f}",
        f"{peer.rate:,.0f} ({peer.contender})" if peer else "",
        times(ratio(results, peer)),
        "; ".join(peer.trials[0]["notes"]) if peer else "",
    ]


def detail_row(job: str, result: Result, results: list[Result]) -> list[str]:
    if result.error:
        return [job, result.contender, "", "", "", "", result.error]
    rates = [trial["rate"] for trial in result.trials]
    return [
        job,
        result.contender,
        f"{result.rate:,.0f}",
        f"{min(rates):,.0f} to {max(rates):,.0f} ({len(rates)})",
        times(ratio(results, result)),
        ", ".join(f"{name}={value}" for name, value in result.settings.items()),
        "; ".join([*result.trials[0]["notes"], *s3_note(result.trials)]),
    ]


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "/") for cell in line) + " |" for line in lines)


def markdown(jobs: Results) -> str:
    details = [detail_row(job, result, results) for job, results in jobs.items() for result in results]
    summary = [summary_row(job, results) for job, results in jobs.items()]
    versions = sorted({result.version for results in jobs.values() for result in results if result.version})
    hardware = "{cores} cores of {cpu}, {memory_gib} GiB, {system}, Python {python}, commit {commit}."
    return "\n\n".join(
        [
            table(["Job", "Contender", "Samples/s", "Range (trials)", "Our ratio", "Settings", "Notes"], details),
            table(["Job", "Ours, samples/s", "Fastest peer", "Ratio", "That peer"], summary),
            f"Medians, on {hardware.format(**machine())} {'; '.join(versions)}.",
        ]
    )


def as_json(jobs: Results) -> dict[str, Any]:
    return {
        "machine": machine(),
        "jobs": {
            job: {
                "ratio": ratio(results, fastest_peer(results)),
                "contenders": [asdict(r) | {"median": None if r.error else r.rate} for r in results],
            }
            for job, results in jobs.items()
        },
    }
