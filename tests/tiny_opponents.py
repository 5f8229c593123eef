"""Tic-tac-toe players. Their names are `tiny_opponents:<function>`."""


def first_free(observation, mask):
    assert observation["observation"].shape == (3, 3, 2)
    return mask.argmax()


def last_free(observation, mask):
    return 8 - mask[::-1].argmax()
