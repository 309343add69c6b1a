"""Growth that only one rank's data brings out has both audit sooner, and warn together."""


def train(loop, wrap):
    raise NotImplementedError
