import os
import random
import subprocess
import sys
from pathlib import Path

from tfrecord.writer import TFRecordWriter

from dali_torch.formats.tfrecord import framing as tfrecord
from tests.records import frame, pack

CHECK = """
from dali_torch.formats.tfrecord import crc
from tests.formats.test_crc import test_every_length_agrees_with_crc32c
assert crc._step is crc._step_by_table
test_every_length_agrees_with_crc32c()
"""


def test_every_length_agrees_with_crc32c():
    rng = random.Random(0)
    payloads = [rng.randbytes(size) for size in [*range(70), *range(1525, 1550), 3072, 4607, 100_003]]
    buffer, starts, sizes = pack([frame(payload) for payload in payloads])
    assert buffer[-4:].tobytes() == TFRecordWriter.masked_crc(payloads[-1])
    tfrecord.verify(buffer, starts, sizes)


def test_tables_agree_too_on_a_cpu_without_the_instruction():
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    subprocess.run([sys.executable, "-c", CHECK], env=environment, cwd=Path(__file__).parents[2], check=True)
