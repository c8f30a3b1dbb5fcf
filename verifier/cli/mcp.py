"""`verifier mcp`: serve agents over stdio."""

from contextlib import closing

from verifier.cli.audit import Endpoints
from verifier.cli.common import DEFAULT_PROFILE, ConfigFile, Device, Json, ModelDir, OptionalProfile
from verifier.errors import BadInput


def mcp(
    profile: OptionalProfile = None,
    model_dir: ModelDir = None,
    device: Device = None,
    chain: Endpoints = None,
    config: ConfigFile = None,
    as_json: Json = False,  # stdout is JSON-RPC either way
) -> None:
    """Serve check, audit, trace and status to an MCP client on stdio. It signs and submits nothing."""
    try:
        from verifier.mcp_server import Tools, build_server
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "mcp":
            raise
        raise BadInput("this needs the mcp extra. In the project's folder: pip install '.[mcp]'") from None

    with closing(Tools(DEFAULT_PROFILE, profile, model_dir, device, config, tuple(chain or ()))) as tools:
        build_server(tools).run("stdio")
