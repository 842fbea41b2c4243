"""Chains in Gadgetron-style XML."""

from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from flowinfer.runtime.chain import STANDARD_STEPS, Chain, Link
from flowinfer.runtime.data.header import parse_xml
from flowinfer.runtime.errors import FlowError, explained, quoted, unknown_name
from flowinfer.runtime.settings import SETTING_NAMES, Origin, Settings
from flowinfer.runtime.steps.base import Step
from flowinfer.runtime.steps.write import WriteFiles
from flowinfer.runtime.system.keywords import checked_keywords

SHIPPED_CHAINS = Path(__file__).parents[1] / "gadgets" / "chains"
ENTRY_POINT_GROUP = "flowinfer.gadgets"


def named_chain(name: str) -> Chain:
    """Return a shipped chain by its name, or else the chain in the file of that name."""
    shipped = {path.stem: path for path in SHIPPED_CHAINS.glob("*.xml")}
    if name in shipped:
        return load_chain(shipped[name])
    if not Path(name).suffix and not Path(name).exists():
        raise unknown_name("chain", name, [*shipped, "FILE.xml"])
    return load_chain(name)


def load_chain(path: str | Path) -> Chain:
    """Read and check a chain file. Files that it names are relative to it."""
    path = Path(path)
    with explained(f"cannot read the chain {path}", OSError):
        text = path.read_bytes()
    try:
        chain = _chain(parse_configuration(text, "the chain"))
    except FlowError as error:
        raise FlowError(f"{path}: {error}") from error
    return replace(chain, name=path.stem, settings=chain.settings.relative_to(path.absolute().parent))


def parse_configuration(text: bytes, what: str) -> Element:
    """Return the root element, with namespaces removed throughout."""
    root = parse_xml(text, what)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def properties_of(element: Element) -> dict[str, str]:
    """Return an element's ``<property>`` children, whose name and value are attributes or child elements."""
    properties = {}
    for entry in element.findall("property"):
        name, value = (entry.get(part, entry.findtext(part)) for part in ("name", "value"))
        if name is None or value is None:
            raise FlowError("every property needs a name and a value")
        if name.strip() in properties:
            raise FlowError(f"the property {quoted(name)} is set twice")
        properties[name.strip()] = value.strip()
    return properties


def _require_children(element: Element, *valid: str) -> None:
    for child in element:
        if child.tag not in valid:
            raise unknown_name(f"element in <{element.tag}>", child.tag, valid)


def _chain(root: Element) -> Chain:
    _require_children(root, "version", "readers", "writers", "stream", "property")
    if (version := root.findtext("version", "2").strip()) != "2":
        raise FlowError(f"the chain has version {quoted(version)}; this flowinfer reads version 2")
    if not (streams := root.findall("stream")):
        return Chain(settings=Settings().updated(properties_of(root), Origin.CHAIN))
    if len(streams) > 1:
        raise FlowError("a chain has one <stream> of <gadget> elements, or none for the standard gadgets")
    _require_children(streams[0], "gadget")
    links, shared = [], properties_of(root)
    for gadget in streams[0]:
        _require_children(gadget, "name", "dll", "classname", "property")
        step, package = _find_gadget((gadget.findtext("classname") or gadget.findtext("name") or "").strip())
        properties = properties_of(gadget)
        for name in set(step.settings) & properties.keys():
            if name in shared:
                raise FlowError(f"the property '{name}' is set twice")
            shared[name] = properties.pop(name)
        links.append(Link(step, _own_properties(step, properties), package))
    return Chain(tuple(links), Settings().updated(shared, Origin.CHAIN))


def _find_gadget(name: str) -> tuple[type[Step], str | None]:
    """Return a gadget, and for a site's own also the distribution that it comes from."""
    standard = {step.__name__: step for step in (*STANDARD_STEPS, WriteFiles)}
    if name in standard:
        return standard[name], None
    added = entry_points(group=ENTRY_POINT_GROUP)
    if name not in added.names:
        raise unknown_name("gadget", name, [*standard, *added.names])
    with explained(f"the gadget '{name}' cannot be loaded", Exception):
        step = added[name].load()
    if not (isinstance(step, type) and issubclass(step, Step) and hasattr(step, "takes") and hasattr(step, "gives")):
        raise FlowError(f"the gadget '{name}' must be a subclass of Step that states 'takes' and 'gives'")
    package = added[name].dist
    return step, f"{package.name} {package.version}" if package else None


def _own_properties(step: type[Step], properties: dict[str, str]) -> dict[str, Any]:
    """Convert properties to the types of the keyword-only arguments of ``step``."""
    for name in properties.keys() & SETTING_NAMES:
        owner = next(other.__name__ for other in STANDARD_STEPS if name in other.settings)
        raise FlowError(f"the property '{name}' belongs to {owner}, not to {step.__name__}")
    return checked_keywords(step.__init__, properties, f"property of {step.__name__}", step.settings)
