"""Run programs written for other packages on ninjaless's ops."""

__all__ = ["enable"]


def enable(*specs: str) -> None:
    """Stand in for packages, or patch them, in this process and its children: `enable("natten==0.17.4")`.

    Call it before importing anything that looks for the package. A real installation is shadowed, not changed.
    """
    from ninjaless.compat import activation, catalog  # this package is imported at start-up, so it stays light

    activation.enable(catalog.resolve_all(specs))
