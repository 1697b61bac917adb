"""What must hold for the batches of a pass. `shares` has each rank's batches, and a batch is a list of rows."""

from collections import Counter

# A crop with its flips is one of some 3,000. Four equal ones are too unlikely to turn up in a million scripts.
EQUAL_CROPS = 4
LONG_ORDER = 14  # Likewise for two equal orders of so many samples.


class Mismatch(AssertionError):
    """The first line of the message names the kind of fault."""


def require(condition, fault, **details):
    if not condition:
        raise Mismatch("\n".join([fault, *(f"  {name}: {value}" for name, value in details.items())]))


def rows(batches):
    return [row for batch in batches for row in batch]


def samples(batches):
    return [row.sample for row in rows(batches)]


def counted(shares):
    return Counter(sample for share in shares for sample in samples(share))


def check_part(shares, expected, batch_size):
    """The shares hold nothing but samples of `expected`, and none too often."""
    sizes = [[len(batch) for batch in share] for share in shares]
    require(all(0 < size <= batch_size for share in sizes for size in share), "A batch has a wrong size", sizes=sizes)
    surplus = counted(shares) - Counter(expected)
    require(not surplus.keys() - set(expected), "Samples differ from torch's", ours=list(surplus), torch=expected)
    require(not surplus, "Samples came too often", surplus=list(surplus))


def check_whole(shares, expected, batch_size, drop_last):
    """The shares hold each sample of `expected` once, in as few steps as can be."""
    check_part(shares, expected, batch_size)
    step = batch_size * len(shares)
    steps = len(expected) // step if drop_last else -(-len(expected) // step)
    missing = Counter(expected) - counted(shares)
    require(missing.total() == (len(expected) % step if drop_last else 0), "Samples are missing", missing=list(missing))
    check_steps(shares, steps)


def check_steps(shares, steps):
    taken = [len(share) for share in shares]
    require(set(taken) == {steps}, "The ranks took a wrong number of steps", taken=taken, expected=steps)


def check_order(batches, expected):
    """The batches hold the first samples of `expected`, in order."""
    ours = samples(batches)
    require(ours == expected[: len(ours)], "The order differs from torch's", ours=ours, torch=expected)


class Draws:
    """Remembers the draws and orders of every pass on every rank, and objects to any that come again."""

    def __init__(self, noisy, shuffled):
        self.noisy, self.shuffled = noisy, shuffled
        self.forget()

    def forget(self):
        self.noise, self.runs, self.passes, self.orders = set(), set(), [], set()

    def check(self, batches):
        seen = rows(batches)
        if self.noisy:
            noise = [draw for row in seen for draw in row.noise]
            require(len(set(noise) - self.noise) == len(noise), "The user's transform drew the same number again")
            self.noise.update(noise)

        crops = [row.crop for row in seen]
        runs = [tuple(crops[start : start + EQUAL_CROPS]) for start in range(len(crops) - EQUAL_CROPS + 1)]
        require(len(set(runs) - self.runs) == len(runs), "A run of crops came again")
        self.runs.update(runs)

        pairs = {(row.sample.number, row.crop) for row in seen}
        require(all(len(pairs & other) < EQUAL_CROPS for other in self.passes), "Samples got the same crops again")
        self.passes.append(pairs)

        order = tuple(row.sample.number for row in seen)
        if self.shuffled and len(set(order)) >= LONG_ORDER:
            require(order not in self.orders, "A shuffled order came again", order=order)
            self.orders.add(order)
