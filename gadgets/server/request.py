"""What a peer asks for. It can pick among installed chains and models, and set values; nothing more."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from flowinfer.runtime.chain import DEFAULT_CHAIN, Chain
from flowinfer.runtime.chain_file import parse_configuration, properties_of
from flowinfer.runtime.errors import FlowError, unknown_name
from flowinfer.runtime.readers.mrd_messages import Kind, Message
from flowinfer.runtime.settings import SETTING_NAMES

STOCK_CLIENT_DEFAULTS = ("", "default", "invertcontrast")
"""What the stock clients ask for when their user names no chain."""
STAGE_ROLE = "gadgetron-stage"


@dataclass
class Request:
    is_stage: bool = False
    """Whether the peer is a Gadgetron, whose rules for errors and text differ from a client's."""
    chain_name: str = DEFAULT_CHAIN
    properties: dict[str, str] = field(default_factory=dict)

    def read(self, message: Message | None) -> None:
        """Take in the configuration message. The role is settled first, so that any error is sent in the right form."""
        if message is None:
            return
        if message.kind is Kind.CONFIG_FILE:
            self.chain_name = message.text.decode(errors="replace")
            return
        self.is_stage |= STAGE_ROLE.encode() in message.text
        root = parse_configuration(message.text, "the configuration")
        if any(child.tag not in ("property", "version") for child in root):
            raise FlowError(
                "a configuration from a peer may hold only properties; install chains with flow-serve --chain"
            )
        self.properties = properties_of(root)
        if (role := self.properties.pop("role", STAGE_ROLE)) != STAGE_ROLE:
            raise unknown_name("role", role, [STAGE_ROLE])
        self.chain_name = self.properties.pop("chain", self.chain_name)
        for name in self.properties.keys() - SETTING_NAMES:
            raise unknown_name("property", name, [*SETTING_NAMES, "chain", "role"])

    def choose(self, chains: Mapping[str, Chain], *parameter_sets: Mapping[str, Any]) -> Chain:
        """Return the chain to run. A name in the scan's parameters replaces the configuration's."""
        name = self.chain_name
        for parameters in parameter_sets:
            lowered = {key.lower(): value for key, value in parameters.items()}
            name = str(lowered.get("customconfig") or lowered.get("config") or name)
        name = name.strip().removesuffix(".xml")
        if name not in chains and name in STOCK_CLIENT_DEFAULTS:
            name = DEFAULT_CHAIN
        if name not in chains:
            raise unknown_name("chain", name, chains)
        self.chain_name = name
        return chains[name]
