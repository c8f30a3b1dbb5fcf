import pytest

from verifier.engine.sizes import parse_size, size_text
from verifier.errors import BadInput


@pytest.mark.parametrize(
    ("written", "size"),
    [("512MiB", 512 << 20), ("18GB", 18 * 10**9), (" 1.5 gib ", 3 << 29), ("0", 0), (4096, 4096)],
)
def test_a_size_is_read_in_either_kind_of_unit(written, size):
    assert parse_size(written) == size


@pytest.mark.parametrize("written", ["", "GB", "-1", -1, "1,5GB", "18G", "18GB more", "50%", "9" * 400, True])
def test_what_is_not_a_size_is_refused_with_an_example(written):
    with pytest.raises(BadInput, match="512MiB"):
        parse_size(written)


def test_a_size_is_shown_as_it_could_be_written():
    assert parse_size(size_text(24_400_000_000)) == 24_400_000_000
