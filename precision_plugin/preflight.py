"""`audit`: ask before a long run."""


def audit() -> None:
    raise NotImplementedError
