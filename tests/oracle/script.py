"""Training scripts as plain data, and a random one for each seed."""

import random
from dataclasses import dataclass

WHOLE = 1000  # More batches than any pass has.
FORKING_SHARE = 0.01  # Starting worker processes costs more than all the rest of a script.
SUBSETS = ("Subset", "random_split", "Subset subclass")
JOINS = ("ConcatDataset", "+", "Mix")


@dataclass(frozen=True)
class Setup:
    data: str  # "folder" or "cifar"
    subclass: str | None  # The method that a subclass of the dataset overrides.
    wraps: tuple[str, ...]  # From the inside out.
    wrapper: bool  # A user's own Dataset goes around it all, and a DistributedSampler shards it.
    own_step: str | None  # Whether the transform has a user's code "first", or only "last".
    collate: bool
    shuffle: bool
    drop_last: bool
    seeding: str  # "seed", "generator" or "manual_seed"


@dataclass(frozen=True)
class Layout:
    ranks: int
    batch_size: int
    workers: int


@dataclass(frozen=True)
class Train:
    """All ranks take so many batches of a new pass, in step."""

    batches: int = WHOLE


@dataclass(frozen=True)
class Alone:
    """One rank takes so many batches of a new pass. One batch is a peek."""

    rank: int
    batches: int


@dataclass(frozen=True)
class Nest:
    """All ranks train for an epoch, and after so many steps one of them makes another pass."""

    after: int
    inner: Alone


@dataclass(frozen=True)
class Zip:
    """All ranks run `zip(loader, loader)`."""


@dataclass(frozen=True)
class SetEpoch:
    on: str  # "loader" or "dataset"
    ahead: int  # Of the last epoch that was set.


@dataclass(frozen=True)
class Replay:
    """All ranks train twice, each time after `set_epoch` with the same number."""

    on: str


@dataclass(frozen=True)
class Change:
    """All ranks change a part of the program."""

    what: str
    in_place: bool
    value: int


@dataclass(frozen=True)
class Resume:
    """All ranks take so many batches, and one saves. A new job loads that state, and ends the epoch."""

    batches: int
    before_saving: str | None  # "peek" on one rank, or "break" on all.
    saver: int
    layout: Layout | None  # None for the same.
    after_loading: str | None  # "peek" on one rank, or "set_epoch" on all.


@dataclass(frozen=True)
class Script:
    seed: int
    setup: Setup
    layout: Layout
    moves: tuple

    def __str__(self):
        moves = (f"  {number}. {move}".replace(f"={WHOLE}", "=all") for number, move in enumerate(self.moves, 1))
        return "\n".join([f"Script {self.seed}", f"  {self.setup}", f"  {self.layout}", *moves])


def generate(seed):
    return _Writer(seed).script()


class _Writer:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.forks = self.chance(FORKING_SHARE)
        wrapper = self.chance(0.08)
        self.setup = setup = Setup(
            data=self.pick("folder", "cifar", "cifar"),
            subclass=self.pick(None, None, None, None, "__getitem__", "__len__"),
            wraps=tuple(self.pick(*SUBSETS, *JOINS) for _ in range(self.pick(0, 0, 0, 1, 1, 2))),
            wrapper=wrapper,
            own_step=self.pick(None, None, None, None, "first", "last"),
            collate=self.chance(0.1),
            shuffle=self.chance(0.8),
            drop_last=self.chance(0.1),
            seeding="manual_seed" if wrapper else self.pick("seed", "generator", "manual_seed"),
        )
        own_code = setup.subclass or setup.own_step or setup.collate or wrapper or "Subset subclass" in setup.wraps
        # CIFAR is read in threads, which are cheap, as long as none of the user's code runs.
        self.threads = setup.data == "cifar" and not own_code and self.chance(0.3)

    def chance(self, share):
        return self.random.random() < share

    def pick(self, *choices):
        return self.random.choice(choices)

    def script(self):
        layout = self.layout()
        moves = [move for _ in range(self.pick(1, 2, 2, 3, 4)) for move in self.moves()]
        return Script(self.seed, self.setup, layout, (*moves, Train()))

    def layout(self):
        workers = self.pick(1, 2, 3) if self.forks or self.threads else 0
        return Layout(self.pick(1, 2, 2, 3), self.pick(2, 3, 4, 5, 8), workers)

    def alone(self):
        return Alone(self.pick(0, 1, 2), self.pick(1, 1, 2, WHOLE))

    def moves(self):
        weights = {"train": 2, "alone": 4, "nest": 1, "zip": 1, "set_epoch": 2, "change": 4}
        if not self.setup.wrapper:  # torch's loader has neither states nor replays, and ours is torch's there.
            weights |= {"replay": 0.5, "resume": 3}
        match self.random.choices(list(weights), list(weights.values()))[0]:
            case "train":
                return [Train(self.pick(1, 2, 3, WHOLE))]
            case "alone":
                return [self.alone()]
            case "nest":
                return [Nest(self.pick(1, 2), self.alone())]
            case "zip":
                return [Zip()]
            case "set_epoch":
                return [SetEpoch(self.pick("loader", "dataset"), self.pick(1, 100))]
            case "replay":
                return [Replay(self.pick("loader", "dataset"))]
            case "change":  # Stale values need a pass before the change.
                return [*self.pick([], [Train(1)], [Train()]), self.change()]
            case "resume":
                return [self.resume()]

    def resume(self):
        return Resume(
            batches=self.pick(1, 2, 3, WHOLE),
            before_saving=self.pick(None, None, "peek", "break"),
            saver=self.pick(0, 1, 2),
            layout=self.pick(None, self.layout(), self.layout()),
            after_loading=self.pick(None, None, "peek", "set_epoch"),
        )

    def change(self):
        """Only changes that torch's own classes survive: its wrappers and samplers keep the lengths that they saw."""
        setup = self.setup
        parts = ["labels", "samples", "crop size", "batch size"]
        parts += ["length"] * (not setup.wraps and not setup.wrapper)
        parts += ["indices"] * any(wrap in SUBSETS for wrap in setup.wraps)
        parts += ["fewer indices"] * (bool(setup.wraps) and setup.wraps[-1] in SUBSETS and not setup.wrapper)
        parts += ["step's attribute", "global"] * bool(setup.own_step)
        parts += ["subclass's attribute"] * (setup.subclass == "__getitem__")
        parts += ["collate_fn"] * (self.forks or not self.threads)
        return Change(self.pick(*parts), self.chance(0.5), self.random.randint(1, 5))
