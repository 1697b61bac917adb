"""Runs the contenders of a job in turn, round after round, and keeps each one's best settings."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from benchmarks.environments import ROOT, UnavailableError
from benchmarks.jobs import SCRATCH, Job
from benchmarks.suites import CONTENDERS

Message = dict[str, Any]
Counters = Callable[[], dict[str, float]]


@dataclass
class Result:
    contender: str
    version: str = ""
    settings: Message = field(default_factory=dict)
    trials: list[Message] = field(default_factory=list)
    rejected: list[Message] = field(default_factory=list)  # trials of the other settings
    error: str | None = None

    @property
    def ours(self) -> bool:
        return self.contender.startswith("ours")

    @property
    def shortcut(self) -> str:
        return CONTENDERS[self.contender].shortcut

    @property
    def rate(self) -> float:
        return statistics.median(trial["rate"] for trial in self.trials)

    def settled(self, rounds: int) -> bool:
        """When most of the rounds agree within 5%, the rest cannot move the median out of that range."""
        rates = [trial["rate"] for trial in self.trials]
        return len(rates) > rounds / 2 and max(rates) <= 1.05 * min(rates)


class Runner(ExitStack):
    """Holds one idle `benchmarks.trial` process for each module, so that libraries are imported once."""

    def __init__(self, rounds: int, smoke: bool) -> None:
        super().__init__()
        self.rounds, self.smoke = rounds, smoke
        self.servers: dict[str, subprocess.Popen[str]] = {}

    def run(self, job: Job, names: list[str], environment: dict[str, str], counters: Counters = dict) -> list[Result]:
        """Each trial also records how much `counters` grew while its clock ran."""
        results = [Result(name) for name in names]
        with tempfile.TemporaryDirectory(dir=SCRATCH, prefix="cache-") as cache:
            if job.start == "cold":  # only the page cache is cold
                environment = {**environment, "DALI_TORCH_CACHE": cache}
            request = {"job": job.name, "smoke": self.smoke, "environment": environment}
            for turn in range(self.rounds):
                for result in in_the_running(results) if turn else results:
                    if result.settled(self.rounds):
                        continue
                    print(f"{job.name}, round {turn + 1}: {result.contender}", file=sys.stderr)
                    try:
                        if turn:
                            result.trials.append(self.ask(result, request | {"settings": result.settings}, counters))
                        else:
                            self.audition(job, result, request, counters)
                    except UnavailableError as error:
                        result.error = str(error)
        return results

    def audition(self, job: Job, result: Result, request: Message, counters: Counters) -> None:
        """The first round tries every variant. The best of them is the first trial, which favours the peer."""
        offer = self.ask(result, request)
        variants = [CONTENDERS[result.contender].settings | variant for variant in offer["variants"]]
        if result.ours and job.start != "steady":  # a rehearsal fills numba's cache
            self.ask(result, request | {"settings": variants[0]})
        trials = [self.ask(result, request | {"settings": one}, counters) | {"settings": one} for one in variants]
        *result.rejected, best = sorted(trials, key=lambda trial: trial["rate"])
        result.version, result.settings, result.trials = offer["version"], best.pop("settings"), [best]

    def ask(self, result: Result, request: Message, counters: Counters = dict) -> Message:
        contender = CONTENDERS[result.contender]
        log = SCRATCH / f"{contender.module}.log"
        if contender.module not in self.servers:
            python = contender.environment.python() if contender.environment else sys.executable
            command = [python, "-m", "benchmarks.trial", contender.module]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            with log.open("w") as errors:
                server = subprocess.Popen(command, cwd=ROOT, stderr=errors, text=True, **pipes)
            self.servers[contender.module] = self.enter_context(server)
        server = self.servers[contender.module]
        with suppress(BrokenPipeError):  # its silence is reported below
            os.write(server.stdin.fileno(), json.dumps(request).encode() + b"\n")
        marks = []
        while "mark" in (reply := json.loads(server.stdout.readline() or '{"error": "did not start"}')):
            marks.append(counters())
        if "error" in reply:
            raise UnavailableError(f"{reply['error'].splitlines()[0][:200]}: see {log.relative_to(ROOT)}")
        return reply | ({name: marks[1][name] - marks[0][name] for name in marks[0]} if marks else {})


def fastest_peer(results: list[Result], same_work: bool = False) -> Result | None:
    peers = (r for r in results if not r.ours and not r.error and not (same_work and r.shortcut))
    return max(peers, key=lambda r: r.rate, default=None)


def in_the_running(results: list[Result]) -> list[Result]:
    """A peer at under three quarters of the speed that it must beat to decide a ratio is not timed again."""
    return [
        r
        for r in results
        if not r.error and (r.ours or r.rate >= 0.75 * fastest_peer(results, same_work=not r.shortcut).rate)
    ]
