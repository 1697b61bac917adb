"""A pytest plugin for Pythons that start workers from a fork server, as 3.14 does. `.ci/versions` loads it.

Such workers are sent their work by pickle, so a test that gives them a lambda or a local class cannot run, with torch's
loader or with ours. It is skipped. Anything of dali_torch's own that cannot be pickled still fails its test.
"""

import importlib
import multiprocessing
import pickle
import re

import numba
import pytest

import dali_torch

_OF_A_TEST = re.compile(r"local object <function test_|local object <class 'tests\.|not found as tests\.")

# The server imports this module too. That spares each worker the seconds that torch, numba and we take to start.
multiprocessing.set_forkserver_preload([__name__])
for _name in dali_torch.__all__:
    getattr(dali_torch, _name)
importlib.import_module("torchvision")
numba.njit(lambda: 0)()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        for cause in (error, error.__cause__, error.__context__):
            if isinstance(cause, pickle.PicklingError) and _OF_A_TEST.search(str(cause)):
                pytest.skip(f"it needs forked workers: {cause}")
        raise
