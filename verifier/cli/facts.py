"""Plain values on their way into a command, and out of it."""

from verifier.cli.common import emit, show_table
from verifier.errors import BadInput


def present(facts: dict[str, object], as_json: bool) -> None:
    if as_json:
        emit(facts)
    else:
        show_table(*((name.replace("_", " "), value) for name, value in facts.items()), header=False)


def read_address(text: str, name: str) -> str:
    """Bech32 may be written in capitals, and the chain takes only the lower case."""
    from verifier.protocol.addresses import address_bytes

    address = text.strip().lower()
    try:
        address_bytes(address)
    except ValueError as error:
        raise BadInput(f"{name}: {error}") from None
    return address
