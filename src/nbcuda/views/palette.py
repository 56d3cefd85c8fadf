"""Colours that read on light and dark backgrounds alike. static/report.css uses the same."""

RED = "#e5484d"
BLUE = "#4c8dd6"
AMBER = "#d9930d"
GREY = "#888888"

ROLE_COLOURS = {"valid": BLUE, "invalid": RED, "ignored": GREY}


def tint(colour: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(colour.removeprefix("#"))
    return f"rgba({red},{green},{blue},{opacity})"
