import torch

from voltrl.policies.actor import restore_generator


def draws_after(state):
    generator = torch.Generator().manual_seed(0)
    restore_generator(generator, state)
    return torch.rand(4, generator=generator).tolist()


def test_a_state_of_the_same_kind_goes_on_exactly():
    source = torch.Generator().manual_seed(7)
    torch.rand(3, generator=source)
    assert draws_after(source.get_state()) == torch.rand(4, generator=source).tolist()


def test_the_state_of_another_kind_of_device_seeds_a_stream_of_its_own():
    # CUDA's is a seed and an offset, of eight bytes each.
    early, late = (torch.tensor([0, offset]).view(torch.uint8) for offset in (4, 8))
    assert draws_after(early) == draws_after(early) != draws_after(late)
