import pytest
import torch
from hypothesis import given, strategies as st

from voltrl.collectors.workers.stepper import Array, SharedArrays
from voltrl.objectives.moments import moments_of
from voltrl.utils.devices import CPU, as_bytes

TYPES = st.sampled_from([torch.bool, torch.uint8, torch.float32, torch.int64, torch.float64])


@given(st.lists(st.tuples(st.lists(st.integers(1, 3), max_size=2), TYPES), min_size=1, max_size=5))
def test_arrays_of_any_types_and_sizes_come_through_one_block_unchanged(kinds):
    arrays = [Array((str(n),), tuple(shape), dtype) for n, (shape, dtype) in enumerate(kinds)]
    sent = {x.path[0]: (3 * torch.rand(3, *x.shape)).floor().to(x.dtype) for x in arrays}
    shared = SharedArrays(arrays, 3)
    shared.download(sent)
    torch.testing.assert_close(shared.upload(CPU), sent)
    for (key,), rows in shared.rows(slice(1, 3)).items():
        assert rows.tolist() == sent[key][1:].tolist()


def test_views_of_every_kind_give_their_own_numbers():
    numbers = torch.arange(6, dtype=torch.uint8).view(2, 3)
    views = [numbers.T, numbers[1, 1].expand(1), numbers[0, :1].expand(2), numbers[:0], numbers[1]]
    assert as_bytes(views).tolist() == [0, 3, 1, 4, 2, 5, 4, 0, 0, 3, 4, 5]


def test_moments_count_only_the_flagged_samples():
    batch, counted = torch.tensor([[1.0], [torch.nan], [3.0]]), torch.tensor([True, False, True])
    assert [float(x) for x in moments_of(batch, counted=counted)] == pytest.approx([2, 2, 1])
