"""Refuses, by name, what TransformerEngine takes and turnout does not."""


def require(operation: str, name: str, value: object, *supported: object) -> None:
    """`value` must be one of `supported`."""
    if not any(value is known or (known is not None and value == known) for known in supported):
        choices = " or ".join(map(repr, supported))
        raise NotImplementedError(f"{operation}: turnout supports only {name}={choices}, got {value!r}")
