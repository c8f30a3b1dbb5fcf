import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_lists_every_package_and_none_is_named_kernels():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(path.parent.relative_to(package.parent).parts)
        for package in (ROOT / "verifier", ROOT / "kernels/verifier_kernels")
        for path in package.rglob("*.py")
    }
    assert set(listed) == found | {"verifier_profiles"}
    assert not (ROOT / "kernels/__init__.py").exists()
