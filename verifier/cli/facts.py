"""A command's result as named facts."""

from verifier.cli.common import emit, show_table


def present(facts: dict[str, object], as_json: bool) -> None:
    if as_json:
        emit(facts)
    else:
        show_table(*((name.replace("_", " "), value) for name, value in facts.items()), header=False)
