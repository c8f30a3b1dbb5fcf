"""Write dossiers and openings, without replacing a file of another kind."""

from pathlib import Path

from verifier.audit.dossier import Dossier
from verifier.errors import BadInput
from verifier.files import write_file
from verifier.stored import Document, write_document

_PAGES = ".md", ".html", ".htm"


def require_replaceable(path: Path, kind: type[Document]) -> None:
    """`--out receipt.md` must not cost anyone their receipt.json."""
    name = kind.model_fields["format"].default
    if path.exists():
        with path.open("rb") as file:
            if f'"format": "{name}"'.encode() not in file.read(64):
                raise BadInput(f"{path} exists, and is not a {name} file; choose another name")


def dossier_files(out: Path) -> list[Path]:
    """The page, if one is wanted, and its JSON twin."""
    if out.suffix.lower() not in (*_PAGES, ".json"):
        raise BadInput(f"{out} must end in .md, .html or .json")
    files = [out, out.with_suffix(".json")] if out.suffix.lower() in _PAGES else [out]
    require_replaceable(files[-1], Dossier)
    return files


def write_dossier(dossier: Dossier, out: Path) -> list[Path]:
    from verifier.audit.render import render

    *pages, twin = files = dossier_files(out)
    mode = 0o600 if dossier.text else 0o644
    for page in pages:
        write_file(page, render(dossier, as_html=page.suffix.lower() != ".md").encode(), mode=mode)
    write_document(dossier, twin, mode=mode)
    return files
