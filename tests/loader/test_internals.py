"""A change in torch's own loader is an error, and never uneven steps."""

import pytest
from torch.utils.data import DataLoader
from torch.utils.data._utils import fetch

from dali_torch.integrations import torch_internals
from tests.sources import labels, numbers


def renamed(self, indexes):
    return self.collate_fn([next(self.dataset_iter) for _ in indexes])


@pytest.mark.parametrize("module", [vars(fetch), globals()], ids=["an argument is renamed", "the fetcher has moved"])
def test_a_fetcher_that_works_differently_is_refused(tmp_path, monkeypatch, module):
    data = numbers(tmp_path, 5, rank=0, world_size=2)
    with monkeypatch.context() as patch:
        patch.setattr(fetch._IterableDatasetFetcher, "fetch", type(renamed)(renamed.__code__, module))
        torch_internals.check.cache_clear()
        with pytest.raises(RuntimeError, match="This version of torch"):
            list(DataLoader(data, 2))
    assert labels(DataLoader(data, 2)) == [0, 2, 4]
