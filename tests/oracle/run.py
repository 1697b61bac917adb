"""Plays a script's moves on all its ranks, in one process."""

import gc
import json
import random
import traceback
import weakref
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch

from tests.oracle import checks
from tests.oracle.checks import require
from tests.oracle.program import GLOBALS, OurProgram, TorchProgram, rows_of
from tests.oracle.script import WHOLE, Alone, Change, Nest, Replay, Resume, Script, SetEpoch, Train, Zip, generate


@dataclass(frozen=True)
class Failure:
    script: Script
    move: int  # 0 while the loaders are made.
    kind: str
    details: str

    def __str__(self):
        return f"{self.script}\nMove {self.move} failed: {self.details}"


def failures(root, seeds):
    """Runs the script of each seed over the data in `root`, and yields those that fail."""
    gc.freeze()  # Or each collection between two jobs would walk all of torch's objects.
    try:
        for seed in seeds:
            if failure := Run(root, generate(seed)).play():
                yield failure
    finally:
        gc.unfreeze()


def take(iterators, batches):
    """Takes up to so many batches from each iterator, in step."""
    shares = [[] for _ in iterators]
    for _ in range(batches):
        step = [next(iterator, None) for iterator in iterators]
        if all(batch is None for batch in step):
            break
        for share, batch in zip(shares, step, strict=True):
            share += [] if batch is None else [rows_of(batch)]
    return shares


class Run:
    def __init__(self, root, script):
        self.root, self.script, self.setup = root, script, script.setup
        self.ours, self.changes = [], []
        self.draws = checks.Draws(bool(self.setup.own_step), self.setup.shuffle and not self.setup.wrapper)
        self.last_set = None  # The last epoch that was given to `set_epoch`.
        self.resumed, self.restored = False, None

    def play(self):
        GLOBALS["value"] = 0
        for seed in (torch.default_generator.manual_seed, np.random.seed, random.seed):
            seed(self.script.seed)
        players = {Train: self.train, Alone: self.alone, Nest: self.nest, Zip: self.zip, Change: self.change}
        players |= {SetEpoch: self.set_epoch, Replay: self.replay, Resume: self.resume}
        number, failure = 0, None
        try:
            self.start_job(self.script.layout, epoch=0)
            for move in self.script.moves:
                number += 1
                players[type(move)](move)
        except checks.Mismatch as error:
            failure = Failure(self.script, number, str(error).splitlines()[0], str(error))
        except Exception as error:
            failure = Failure(self.script, number, f"{type(error).__name__}: {error!s:.60}", traceback.format_exc())
        self.end_job()
        return failure

    def start_job(self, layout, epoch):
        self.layout, self.torchs_batches = layout, None
        self.epochs = [epoch] * layout.ranks  # What each rank's state should say, or None where that is left open.
        self.ours = [OurProgram(self.root, self.script, layout, rank) for rank in range(layout.ranks)]
        torch_ranks = layout.ranks if self.setup.wrapper else 1
        self.torchs = [TorchProgram(self.root, self.script, layout, rank) for rank in range(torch_ranks)]
        for change in self.changes:
            for program in self.ours + self.torchs:
                program.change(change)

    def end_job(self):
        """Loaders of one process take each other for ranks of one job, so none may outlive its own."""
        loaders = [weakref.ref(program.loader) for program in self.ours]
        for loader in loaders:
            loader().close()
        self.ours = []
        if any(loader() is not None for loader in loaders):
            gc.collect()

    def torch_gives(self):
        """The batches of each of torch's loaders, for the program as it is now."""
        if self.torchs_batches is None:
            self.torchs_batches = take([iter(program.loader) for program in self.torchs], WHOLE)
        return self.torchs_batches

    def expected(self):
        return checks.samples(self.torch_gives()[0])

    def steps(self):
        if self.setup.wrapper:
            return len(self.torchs[0].loader)
        steps, left = divmod(len(self.expected()), self.layout.ranks * self.layout.batch_size)
        return steps + bool(left and not self.setup.drop_last)

    def new_passes(self):
        return [iter(program.loader) for program in self.ours]

    def check(self, shares, asked, ranks=None):
        """Checks a pass from which some ranks, or all, asked so many batches."""
        ranks, steps = ranks or range(self.layout.ranks), self.steps()
        lengths = [len(self.ours[rank].loader) for rank in ranks]
        require(set(lengths) == {steps}, "len(loader) is wrong", lengths=lengths, expected=steps)
        checks.check_steps(shares, min(asked, steps))
        if self.setup.wrapper:
            for rank, share in zip(ranks, shares, strict=True):
                checks.check_order(share, checks.samples(self.torch_gives()[rank]))
        elif asked >= steps and len(ranks) == self.layout.ranks:
            checks.check_whole(shares, self.expected(), self.layout.batch_size, self.setup.drop_last)
        else:
            checks.check_part(shares, self.expected(), self.layout.batch_size)
        for rank, share in zip(ranks, shares, strict=True):
            if not self.setup.shuffle and not self.setup.wrapper:
                checks.check_order(share, self.expected()[rank :: self.layout.ranks])
            self.draws.check(share)

    def count_pass(self, asked, ranks=None):
        """Advances the epochs that the states should give, for a pass that was not inside another."""
        finished = asked >= self.steps()
        broken = not finished and asked > 1
        # Two cases are left open: a break on only some ranks, and whether a resumed job knows of earlier `set_epoch`s.
        unclear = (ranks and self.layout.ranks > 1) or (self.resumed and self.last_set is not None)
        left_open = not self.steps() or (broken and unclear)
        for rank in ranks or range(self.layout.ranks):
            if left_open or self.epochs[rank] is None:
                self.epochs[rank] = None
            else:
                self.epochs[rank] += finished or (broken and self.last_set is None)

    def train(self, move):
        shares = take(self.new_passes(), move.batches)
        self.check(shares, move.batches)
        self.count_pass(move.batches)
        return shares

    def alone(self, move, nested=False):
        rank = move.rank % self.layout.ranks
        self.check(take([iter(self.ours[rank].loader)], move.batches), move.batches, [rank])
        if not nested:
            self.count_pass(move.batches, [rank])

    def nest(self, move):
        passes = self.new_passes()
        before = take(passes, move.after)
        self.alone(move.inner, nested=move.after <= self.steps())
        self.check([first + rest for first, rest in zip(before, take(passes, WHOLE), strict=True)], WHOLE)
        self.count_pass(WHOLE)

    def zip(self, _):
        pairs = [zip(program.loader, program.loader, strict=False) for program in self.ours]
        steps = list(zip(*pairs, strict=True))
        for side in (0, 1):
            self.check([[rows_of(step[rank][side]) for step in steps] for rank in range(len(pairs))], WHOLE)
        self.count_pass(WHOLE)

    def change(self, change):
        for program in self.ours + self.torchs:
            program.change(change)
        self.torchs_batches = None
        if change.what == "batch size":
            self.layout = replace(self.layout, batch_size=self.torchs[0].loader.batch_sampler.batch_size)
        else:
            self.changes.append(change)

    def choose_epoch(self, epoch, on):
        for program in self.ours + self.torchs:
            program.set_epoch(epoch, on)
        self.last_set, self.epochs = epoch, [epoch] * self.layout.ranks
        if self.setup.wrapper:
            self.torchs_batches = None

    def set_epoch(self, move):
        if move.ahead == 1 and (self.layout.ranks == 1 or self.resumed):
            self.draws.forget()  # Passes may have counted up to this epoch by themselves, so it may be a replay.
        epoch = (self.last_set or 0) + move.ahead
        self.choose_epoch(epoch + (epoch == self.restored), move.on)  # That one would go back to the saved place.

    def replay(self, move):
        self.set_epoch(SetEpoch(move.on, 100))
        first = self.train(Train())
        self.choose_epoch(self.last_set, move.on)
        require(take(self.new_passes(), WHOLE) == first, "The same set_epoch gave other batches")
        self.count_pass(WHOLE)

    def resume(self, move):
        if not self.steps():
            return
        state, delivered, uninterrupted = self.save(move)
        rest = list((Counter(self.expected()) - checks.counted(delivered)).elements()) if state["position"] else []
        rest = [] if state["position"] == state["size"] else rest  # `drop_last` has left those out.
        old, new = self.layout, move.layout or self.layout
        if rest and len(rest) < new.ranks * (new.batch_size if self.setup.drop_last else 1):
            new = old  # The new ranks could not all take a step.
        self.end_job()
        self.start_job(new, state["epoch"])
        self.resumed, self.restored = True, state["epoch"]
        for program in self.ours:
            program.loader.load_state_dict(json.loads(json.dumps(state)))
        if move.after_loading == "set_epoch":
            self.choose_epoch(state["epoch"], "loader")
            self.draws.forget()
        if not rest:
            if state["position"]:
                require(not any(take(self.new_passes(), WHOLE)), "An epoch that had ended gave more")
                self.count_pass(WHOLE)
            return

        # A peek that takes all of a rank's rest would end the epoch.
        peeks = move.after_loading == "peek" and len(rest) >= 2 * new.ranks * new.batch_size
        if peeks:
            peek = [rows_of(batch) for batch in islice(self.ours[move.saver % new.ranks].loader, 1)]
            checks.check_part([peek], rest, new.batch_size)
        shares = take(self.new_passes(), WHOLE)
        checks.check_whole(shares, rest, new.batch_size, self.setup.drop_last)
        if (new.ranks, new.batch_size) == (old.ranks, old.batch_size) and uninterrupted and not peeks:
            require(shares == uninterrupted, "The resumed batches differ from those of the job that went on")
        for share in shares:
            self.draws.check(share)
        self.count_pass(WHOLE)

    def save(self, move):
        """Gives the state, the batches before it, and those that the job gets after it unless it breaks off."""
        passes, saver = self.new_passes(), move.saver % self.layout.ranks
        if move.batches == 1 and move.before_saving == "break" and self.last_set is not None:
            move = replace(move, batches=2)  # One `next` after the chosen epoch would be a peek.
        delivered, finished = take(passes, move.batches), move.batches >= self.steps()
        self.check(delivered, move.batches)
        if move.before_saving == "peek" and not finished:
            self.alone(Alone(move.saver // 2, 1), nested=True)
        state = self.ours[saver].loader.state_dict()
        position = len(self.expected()) if finished else checks.counted(delivered).total()
        if ended := move.before_saving == "break" or move.batches > self.steps():
            passes.clear()
            state = self.ours[saver].loader.state_dict()
        over = finished and ended  # After its last batch, an epoch lasts until its loop has ended.
        position = 0 if over else position
        require(state["position"] == position, "The state's position is wrong", state=state, expected=position)
        if self.epochs[saver] is not None:
            epoch = self.epochs[saver] + over
            if over and self.last_set is not None and epoch > self.last_set + 1:
                epoch = state["epoch"] if state["epoch"] == self.last_set + 1 else epoch  # They may be extra passes.
            require(state["epoch"] == epoch, "The state's epoch is wrong", state=state, expected=epoch)
        return state, delivered, take(passes, WHOLE)
