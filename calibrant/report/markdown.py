"""Markdown for MLflow's and Prefect's pages."""

import re


def as_text(text: str) -> str:
    """Names from users' models must not become links, images or HTML."""
    return re.sub(r"[!-/:-@\[-`{-~]", lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
