"""What a layer keeps, where its family says nothing else."""


class Copies:
    """For the backward pass: copies of its width and its inner width for a token, and numbers for each head and pair
    of tokens."""

    width_copies = 6
    inner_copies = 2
    pair_copies = 2
