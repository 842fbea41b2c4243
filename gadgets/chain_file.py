"""The chains that a server offers."""

from collections.abc import Sequence
from pathlib import Path

from flowinfer.runtime.chain import DEFAULT_CHAIN, Chain
from flowinfer.runtime.chain_file import SHIPPED_CHAINS, load_chain
from flowinfer.runtime.errors import FlowError

__all__ = ["SHIPPED_CHAINS", "installed_chains", "load_chain"]


def installed_chains(files: Sequence[Path] = ()) -> dict[str, Chain]:
    """Return the shipped chains and those in ``files``, by their stems. The first of ``files`` is also the default."""
    if len({path.stem for path in files}) < len(files) or DEFAULT_CHAIN in [path.stem for path in files[1:]]:
        raise FlowError(f"chain files need different names, and only the first may be named '{DEFAULT_CHAIN}'")
    chains = {path.stem: load_chain(path) for path in (*sorted(SHIPPED_CHAINS.glob("*.xml")), *files)}
    if files:
        chains[DEFAULT_CHAIN] = chains[files[0].stem]
    return chains
