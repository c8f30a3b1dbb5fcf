"""The node's settings: flags, then VERIFIER_* variables, then one TOML file."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from verifier.engine.interface import Fp8Scales
from verifier.engine.sizes import parse_size
from verifier.errors import BadInput
from verifier.files import read_bounded
from verifier.protocol.records import Address, Hash, explain

DEFAULT_CONFIG = Path("verifier.toml")
# The TOML parser's time and memory grow with the square of the dots in a key, and with dots times lines.
MAX_BYTES, MAX_LINES, MAX_DOTS = 1 << 20, 5_000, 2_000


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    if "\0" in str(path):
        raise ValueError("a path cannot hold a null character")
    expanded = os.path.expanduser(path)  # noqa: PTH111, since Path's own raises for an unknown user
    return Path((info.context or {}).get("base", "."), expanded)


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _size(value: object) -> object:
    try:
        return parse_size(value) if isinstance(value, str) else value
    except BadInput as error:
        raise ValueError(str(error)) from None


LocalPath = Annotated[Path, AfterValidator(_beside_the_file)]
Lower = BeforeValidator(_lower)
Count = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[Count, Field(ge=1)]
Url = Annotated[str, Field(pattern=r"^(?i)https?://")]


class Section(BaseModel, frozen=True, extra="forbid", validate_default=True, hide_input_in_errors=True):
    pass


class KeySettings(Section):
    keystore: LocalPath = Path("service-key.json")
    next_keystore: LocalPath = Path("next-service-key.json")  # for a rotation; it has the same password
    password_file: LocalPath | None = None


class ChainSettings(Section):
    id: str
    endpoints: Annotated[list[Url], Field(min_length=1)]
    ca_file: LocalPath | None = None  # trusted beside the public authorities
    gas_price: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None  # else the endpoint's least


class BuilderSettings(Section):
    allow_plaintext: bool = False
    api_keys: dict[Address, SecretStr] = {}  # by the Builder's operator address


class DutySettings(Section):
    max_at_risk: Count = 2  # jailings, and everything that could still become one
    max_at_risk_at_first: Count = 1  # until a duty has been revealed on this chain
    raise_for_round_two: bool = False
    min_free_disk_bytes: Count = 1 << 30
    keep_days: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 90  # of a closed duty's rows


class EngineSettings(Section):
    kind: Annotated[Literal["local", "supervised", "ray", "vllm"], Lower] = "supervised"
    device: Annotated[str | None, Lower] = None
    weight_memory: Annotated[Count, BeforeValidator(_size)] | None = None  # by default what fits
    fp8_scales: Annotated[Fp8Scales, Lower] = "stored"
    batch_tokens: Positive | None = None
    prefix_cache_bytes: Count | None = None
    ray_address: str | None = None
    replicas: Positive | None = None
    url: Url | None = None  # of the vLLM server

    @property
    def needs_weights(self) -> bool:
        return self.kind != "vllm"

    @model_validator(mode="after")
    def _require_its_own_keys(self) -> Self:
        if (self.kind == "vllm") != (self.url is not None):
            raise ValueError('url and kind = "vllm" go together')
        if self.kind != "ray" and (self.ray_address or self.replicas):
            raise ValueError('ray_address and replicas are for kind = "ray"')
        return self


class ServedProfile(Section):
    """The chain gives the Profile itself. These say which one, and where its files are."""

    model_id: Annotated[Hash, Lower]
    version: Annotated[int, Field(ge=1, lt=2**32)] = 1
    manifest: LocalPath | None = None  # a manifest, or a Profile folder; by default it is downloaded
    model_dir: LocalPath | None = None  # by default the model is downloaded

    @property
    def key(self) -> tuple[bytes, int]:
        return self.model_id, self.version


class MetricsSettings(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 9464  # 0 takes any free port


class Settings(Section):
    operator: Annotated[Address, Lower]
    state_dir: LocalPath = Path("state")
    key: KeySettings = Field(default_factory=dict)  # type: ignore[assignment]
    chain: ChainSettings
    builders: BuilderSettings = BuilderSettings()
    duties: DutySettings = DutySettings()
    engine: EngineSettings = EngineSettings()
    profiles: list[ServedProfile] = []
    ipfs_gateway: str | None = None  # for manifests at ipfs:// addresses
    metrics: MetricsSettings = MetricsSettings()


class _Variables(BaseSettings, Settings):
    model_config = SettingsConfigDict(env_prefix="VERIFIER_", env_nested_delimiter="__", defer_build=True)


def merged(*layers: Any) -> Any:
    """Later layers win, table by table. Keys are read in any letter case, and None sets nothing."""
    *_, last = layers
    if isinstance(last, list):
        return [merged(item) for item in last]
    if not isinstance(last, dict):
        return last
    values: dict[str, list[Any]] = {}
    for layer in layers:
        for key, value in layer.items() if isinstance(layer, dict) else ():
            if value is not None:
                values.setdefault(key.lower(), []).append(value)
    return {key: merged(*stack) for key, stack in values.items()}


def read_toml(file: Path) -> bytes:
    """Empty if there is no such file."""
    data = read_bounded(file, MAX_BYTES) if file.exists() else b""
    for name, count, limit in ("lines", data.count(b"\n"), MAX_LINES), ("dots", data.count(b"."), MAX_DOTS):
        if count > limit:
            raise BadInput(f"{file} has {count:,} {name}; the limit is {limit:,}")
    return data


def read_variables() -> dict[str, Any]:
    try:
        return EnvSettingsSource(_Variables)()
    except (SettingsError, RecursionError) as error:
        raise BadInput(f"a VERIFIER_ variable cannot be read: {error}") from None


def validate(file: Path, values: dict[str, Any]) -> Settings:
    """Relative paths count from the file's folder."""
    return Settings.model_validate(values, context={"base": file.absolute().parent})


def load_settings(path: Path | None = None, **flags: Any) -> Settings:
    """With no file, the variables must say everything."""
    file, variables = path or DEFAULT_CONFIG, read_variables()
    if not file.exists() and (path or not variables):
        raise BadInput(f"there is no settings file at {file}; name one with --config")
    try:
        values = merged(tomllib.loads(read_toml(file).decode("utf-8-sig")), variables, flags)
    except UnicodeDecodeError:
        raise BadInput(f"{file} is not UTF-8 text") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"{file} is not valid TOML: {error}") from None
    except ValueError:  # Python's own limit on an integer's digits
        raise BadInput(f"{file} holds a number with too many digits") from None
    if "bus" in values:
        raise BadInput(
            f"the network no longer has a bus: remove the [bus] table from {file}, and any VERIFIER_BUS__ "
            "variable. CHANGELOG.md has the upgrade step"
        )
    try:
        return validate(file, values)
    except ValidationError as error:
        raise BadInput(f"the settings in {file} are not valid: {explain(error)}") from None
