"""The order of CUDA calls, seen by a stand-in. Only tests/gpu can show that this order is enough."""

import gc
import threading
import weakref
from collections import OrderedDict, defaultdict, namedtuple
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.overrides import TorchFunctionMode

from dali_torch.batch.deferred import Program, Unfinished
from dali_torch.batch.features import Items, Ragged
from dali_torch.loader import transfer as module
from dali_torch.loader.transfer import LEAD, Transfer, map_tensors

CUDA = torch.device("cuda", 1)


@dataclass(eq=False)
class Event:
    log: list
    stream: object = None

    def synchronize(self):
        self.log.append(("host waits", self))


@dataclass(eq=False)
class Stream:
    log: list

    def record_event(self, event=None):
        event = event or Event(self.log)
        event.stream = self
        self.log.append(("event", event))
        return event

    def wait_event(self, event):
        self.log.append(("wait", self, event))


class Cuda(TorchFunctionMode):
    """Logs the calls. Meta tensors stand for those on the device."""

    def __init__(self):
        super().__init__()
        self.log, self.streams, self.pinned = [], [], []
        self.default, self.current = Stream(self.log), threading.local()

    def new_stream(self, device):
        self.streams.append(Stream(self.log))
        return self.streams[-1]

    def current_stream(self, device):
        return getattr(self.current, "stream", None) or self.default

    @contextmanager
    def using(self, name, value):
        before = getattr(self.current, name, None)
        setattr(self.current, name, value)
        yield
        setattr(self.current, name, before)

    def calls(self, name):
        return [call[1:] for call in self.log if call[0] == name]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.pin_memory:
            self.log.append(("pin", getattr(self.current, "device", None)))
            self.pinned.append(torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype).copy_(args[0]))
            return self.pinned[-1]
        if function is torch.Tensor.to and args[1:] == (CUDA,):
            if args[0].is_cpu:
                asynchronous = kwargs.get("non_blocking") and any(args[0] is each for each in self.pinned)
                self.log.append(("copy" if asynchronous else "blocking copy", self.current_stream(CUDA)))
            return args[0].to("meta")
        return function(*args, **kwargs)


@pytest.fixture
def cuda(monkeypatch):
    with Cuda() as cuda:
        monkeypatch.setattr(module, "_idle_streams", defaultdict(list))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, on: cuda.log.append(("hold", id(tensor), on)))
        monkeypatch.setattr(torch.cuda, "Stream", cuda.new_stream)
        monkeypatch.setattr(torch.cuda, "Event", lambda blocking: Event(cuda.log))
        monkeypatch.setattr(torch.cuda, "current_stream", cuda.current_stream)
        monkeypatch.setattr(torch.cuda, "stream", lambda stream: cuda.using("stream", stream))
        monkeypatch.setattr(torch.cuda, "device", lambda device: cuda.using("device", device))
        yield cuda


def test_copies_come_from_pinned_memory_on_the_side_stream_and_the_event_follows(cuda):
    sent = Transfer(CUDA, pin=False).send((torch.ones(2), {"label": torch.ones(2)}))
    (side,) = cuda.streams
    assert cuda.log == [("pin", CUDA), ("copy", side)] * 2 + [("event", sent.done)]
    assert sent.done.stream is side and cuda.current_stream(CUDA) is cuda.default


def test_the_stream_current_at_receipt_waits_and_holds_every_copy(cuda):
    transfer, consumer = Transfer(CUDA, pin=False), Stream(cuda.log)
    sent = transfer.send([torch.ones(2), Ragged(torch.ones(3), torch.tensor([0, 1, 3]))])
    with torch.cuda.stream(consumer):
        dense, ragged = transfer.receive(sent)
    assert cuda.calls("wait") == [(consumer, sent.done)]
    assert cuda.calls("hold") == [(id(tensor), consumer) for tensor in (dense, *ragged)]
    assert not cuda.calls("blocking copy") + cuda.calls("host waits")


def test_another_thread_selects_the_device_and_uses_the_same_stream(cuda):
    transfer = Transfer(CUDA, pin=False)

    def send():
        with cuda:
            transfer.send(torch.ones(1))

    transfer.send(torch.ones(1))
    thread = threading.Thread(target=send)
    thread.start()
    thread.join()
    assert cuda.calls("pin") == [(CUDA,)] * 2 and cuda.calls("copy") == [tuple(cuda.streams)] * 2


def test_a_source_runs_once_a_load_on_the_side_stream_and_each_step_holds_its_pictures(cuda):
    made = torch.empty(3, 3, 4, 4, device="meta")

    def source(column, device):
        cuda.log.append(("source", cuda.current_stream(device)))
        return made

    transfer = Transfer(CUDA, pin=False)
    steps = transfer.send_load([Unfinished(np.arange(3), np.zeros(3, np.uint64), Program((), source))], [0, 2, 3])
    assert cuda.log == [("source", cuda.streams[0]), ("event", steps[0].done)] and steps[1].done is steps[0].done
    images = [transfer.receive(sent)[0] for sent in steps]
    assert [(len(image.column), image.program) for image in images] == [(2, Program(())), (1, Program(()))]
    assert cuda.calls("hold") == [(id(made), cuda.default)] * 2


def test_small_steps_share_the_copy_of_a_column_unless_it_is_ragged(cuda):
    transfer = Transfer(CUDA, pin=False)
    steps = transfer.send_load((torch.ones(3), Ragged(torch.ones(4), torch.tensor([0, 1, 3, 4]))), [0, 2, 3])
    assert [len(each) for each in cuda.pinned] == [3, 3, 3, 1, 2] and cuda.log[-1] == ("event", steps[1].done)
    assert [len(sent.copies) for sent in steps] == [3, 3] and steps[0].copies[0] is steps[1].copies[0]


def test_a_dropped_batch_is_freed_without_the_cycle_collector(cuda):
    gc.disable()
    try:
        transfer = Transfer(CUDA, pin=False)
        copies = [weakref.ref(transfer.receive(transfer.send([torch.ones(2)]))[0])]
        copies += [weakref.ref(transfer.receive(*transfer.send_load([torch.ones(2)], [0, 2]))[0])]
        assert [copy() for copy in copies] == [None, None]
    finally:
        gc.enable()


def test_the_host_waits_only_for_batches_that_are_far_behind(cuda):
    transfer = Transfer(CUDA, pin=False)
    for _ in range(LEAD + 3):
        transfer.receive(transfer.send(torch.ones(1)))
    receipts = [call for call in cuda.calls("event") if call[0].stream is cuda.default]
    assert cuda.calls("host waits") == receipts[:3]


def test_live_loaders_have_a_stream_each_and_later_ones_reuse_them(cuda):
    for _ in range(3):
        pair = Transfer(CUDA, pin=False), Transfer(CUDA, pin=False)
        assert len({each.send(torch.ones(1)).done.stream for each in pair}) == 2
        del pair
        gc.collect()
    assert len(cuda.streams) == 2


def test_what_is_pinned_is_dense_and_keeps_channels_last(cuda):
    last = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    batch = [torch.ones(1).expand(4), torch.arange(12).view(3, 4)[:, ::2], last]
    Transfer(CUDA, pin=False).send(batch)
    assert [each.stride() for each in cuda.pinned] == [(1,), (2, 1), last.stride()]
    assert all(map(torch.equal, cuda.pinned, batch))


def test_objects_that_move_themselves_do_so_on_the_callers_stream(cuda):
    class Boxes:
        def to(self, device):
            return cuda.current_stream(device)

    transfer = Transfer(CUDA, pin=False)
    assert transfer.receive(transfer.send([Boxes()])) == [cuda.default]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_other_devices_make_no_cuda_call(cuda, device):
    transfer = Transfer(torch.device(device), pin=False)
    assert transfer.receive(transfer.send(torch.ones(1))).device.type == device
    assert transfer.needed == (device == "meta") and not cuda.log


def test_nests_keep_their_types_and_are_not_changed_in_place():
    @dataclass(frozen=True)
    class Sample:
        value: torch.Tensor
        name: str

    pair, one = namedtuple("Pair", "left right"), torch.ones(())
    names, packed = Items([b"a"]), pack_sequence([torch.ones(1)])
    batch = OrderedDict(pair=pair(one, [one, 7]), sample=Sample(one, "a"), names=names, packed=packed)
    mapped = map_tensors(lambda tensor: int(tensor) + 1, batch)
    assert type(mapped) is OrderedDict and type(mapped["pair"]) is pair
    assert (mapped["pair"], mapped["sample"]) == ((2, [2, 7]), Sample(2, "a"))
    assert mapped["names"] is names and mapped["packed"] is packed
    assert batch["sample"].value is one and batch["pair"].left is one
