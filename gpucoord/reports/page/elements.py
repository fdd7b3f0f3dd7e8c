"""Building HTML and SVG elements. A string is always text: ElementTree escapes it when the page is written."""

from xml.etree.ElementTree import Element

from gpucoord.common.strings import printable

Content = Element | str | None


def element(tag: str, *contents: Content, **attributes: str | float) -> Element:
    """The tag may have classes, as in "td.number". An underscore in an attribute's name stands for a dash."""
    name, *classes = tag.split(".")
    made = Element(name, {key.replace("_", "-"): printable(_written(value)) for key, value in attributes.items()})
    if classes:
        made.set("class", " ".join(classes))
    for content in contents:
        if isinstance(content, Element):
            made.append(content)
        elif content and len(made):
            made[-1].tail = (made[-1].tail or "") + _text(content)
        elif content:
            made.text = (made.text or "") + _text(content)
    return made


def user_text(text: str) -> Element:
    """A name that is written from right to left must not reorder the figures around it."""
    return element("bdi", text)


def across(part: float) -> str:
    """Return a position as a part of the width. Charts thus stretch with the page, and their text keeps its size."""
    return f"{100 * part:.2f}%"


def _written(value: str | float) -> str:
    return value if isinstance(value, str) else f"{round(value, 2):g}"


def _text(text: str) -> str:
    return "\N{NO-BREAK SPACE}".join(map(printable, text.split("\N{NO-BREAK SPACE}")))
