"""The installed commands."""


def train() -> None:
    from train import main

    main()


def evaluate() -> None:
    from linear_eval import main

    main()


def export() -> None:
    from export import main

    main()


def compare() -> None:
    from compare import main

    main()
