"""Building HTML as a tree, so that text can never become markup."""

from typing import Any
from xml.etree.ElementTree import Element

from ope_jax.core.errors import printable
from ope_jax.report.text import numbers

Child = Element | str | None


def tag(name: str, *children: Child, **attributes: str) -> Element:
    """`name` may carry classes, as in "td.number". Children that are None are left out."""
    name, *classes = name.split(".")
    element = Element(name, {"class": " ".join(classes)} if classes else {}, **attributes)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child:
            element.text = (element.text or "") + printable(child)
    return element


def badge(verdict: str) -> Element:
    return tag(f"span.badge.{verdict}", verdict.replace("_", " "))


def estimate(entry: dict[str, Any], signed: bool = False) -> tuple[Child, ...]:
    """A value, which never appears apart from its interval."""
    if entry["value"] is None:
        return ("-",)
    value, interval = numbers(entry)
    return tag("b", "+" * (signed and entry["value"] > 0) + value), " ", tag("small", interval)
