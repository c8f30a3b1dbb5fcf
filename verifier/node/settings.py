"""The node's settings: flags, then VERIFIER_* variables, then one TOML file."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from verifier.errors import BadInput
from verifier.files import read_bounded
from verifier.protocol.records import Address, Hash, explain

DEFAULT_CONFIG = Path("verifier.toml")


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    if "\0" in str(path):
        raise ValueError("a path cannot hold a null character")
    expanded = os.path.expanduser(path)  # noqa: PTH111, since Path's own raises for an unknown user
    return Path((info.context or {}).get("base", "."), expanded)


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


LocalPath = Annotated[Path, AfterValidator(_beside_the_file)]
Lower = BeforeValidator(_lower)


class Section(BaseModel, frozen=True, extra="forbid", validate_default=True, hide_input_in_errors=True):
    pass


class KeySettings(Section):
    keystore: LocalPath = Path("service-key.json")
    password_file: LocalPath | None = None


class ChainSettings(Section):
    id: str
    endpoints: Annotated[list[Annotated[str, Field(pattern=r"^https?://")]], Field(min_length=1)]
    gas_price: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = (
        None  # by default the chain's least
    )


class BuilderSettings(Section):
    allow_plaintext: bool = False
    api_keys: dict[Address, SecretStr] = {}  # by the Builder's operator address


class BusSettings(Section):
    enabled: bool = True
    servers: list[str] = []  # by default those that a Builder names
    ca_file: LocalPath | None = None
    allow_plaintext: bool = False


class DutySettings(Section):
    max_at_risk: Annotated[int, Field(ge=0)] = 2  # raised hands + open duties + jail count
    raise_for_round_two: bool = False
    min_free_disk_bytes: Annotated[int, Field(ge=0)] = 1 << 30


class EngineSettings(Section):
    kind: Annotated[Literal["local", "supervised", "ray"], Lower] = (
        "supervised"  # a node supervises a local one too
    )
    device: Annotated[str | None, Lower] = None
    batch_tokens: int | None = None
    prefix_cache_bytes: int | None = None
    ray_address: str | None = None
    replicas: Annotated[int, Field(ge=1)] | None = None


class ServedProfile(Section):
    """The chain gives the Profile itself. These say which one, and where its files are."""

    model_id: Annotated[Hash, Lower]
    version: Annotated[int, Field(ge=1)] = 1
    manifest: LocalPath | None = None  # a manifest, or a Profile folder; by default it is downloaded
    model_dir: LocalPath | None = None  # by default the model is downloaded


class MetricsSettings(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 9464  # 0 takes any free port


class Settings(Section):
    operator: Annotated[Address, Lower]
    state_dir: LocalPath = Path("state")
    key: KeySettings = Field(default_factory=dict)  # type: ignore[assignment]
    chain: ChainSettings
    builders: BuilderSettings = BuilderSettings()
    bus: BusSettings = BusSettings()
    duties: DutySettings = DutySettings()
    engine: EngineSettings = EngineSettings()
    profiles: list[ServedProfile] = []
    ipfs_gateway: str | None = None  # for manifests at ipfs:// addresses
    metrics: MetricsSettings = MetricsSettings()


class _Variables(BaseSettings, Settings):
    model_config = SettingsConfigDict(env_prefix="VERIFIER_", env_nested_delimiter="__", defer_build=True)


def _merged(*layers: Any) -> Any:
    """Later layers win, table by table. Keys are read in any letter case, and None sets nothing."""
    *_, last = layers
    if isinstance(last, list):
        return [_merged(item) for item in last]
    if not isinstance(last, dict):
        return last
    values: dict[str, list[Any]] = {}
    for layer in layers:
        for key, value in layer.items() if isinstance(layer, dict) else ():
            if value is not None:
                values.setdefault(key.lower(), []).append(value)
    return {key: _merged(*stack) for key, stack in values.items()}


def load_settings(path: Path | None = None, **flags: Any) -> Settings:
    """Relative paths count from the file's folder. With no file, the variables must say everything."""
    file = path or DEFAULT_CONFIG
    try:
        variables = EnvSettingsSource(_Variables)()
        if not file.exists() and (path or not variables):
            raise BadInput(f"there is no settings file at {file}; name one with --config")
        text = read_bounded(file, 1 << 20).decode("utf-8-sig") if file.exists() else ""
        merged = _merged(tomllib.loads(text), variables, flags)
        return Settings.model_validate(merged, context={"base": file.absolute().parent})
    except UnicodeDecodeError:
        raise BadInput(f"{file} is not UTF-8 text") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"{file} is not valid TOML: {error}") from None
    except SettingsError as error:
        raise BadInput(f"a VERIFIER_ variable cannot be read: {error}") from None
    except ValidationError as error:
        raise BadInput(f"the settings in {file} are not valid: {explain(error)}") from None
