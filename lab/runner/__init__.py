"""The lab's host side: builds the image, boots guests and collects their results."""

from pathlib import Path

LAB_DIR = Path(__file__).resolve().parent.parent
CHECKOUT = LAB_DIR.parent


class LabError(Exception):
    """The lab cannot run; the message says what to do about it."""
