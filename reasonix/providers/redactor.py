"""Keeping our secrets out of what a server says back."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from urllib.parse import quote


class Redactor:
    """Takes secrets out of a server's text, as they are or as JSON or a URL would spell them."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = [secret for secret in secrets if secret]

    def __call__(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            escaped = json.dumps(secret)[1:-1]
            for form in {secret, escaped, escaped.replace("/", "\\/"), quote(secret, safe="")}:
                if len(secret) >= 8:
                    text = text.replace(form, "[redacted]")
                else:  # A placeholder such as "x" must not eat into words.
                    text = re.sub(rf"(?<![\w-]){re.escape(form)}(?![\w-])", "[redacted]", text)
            if len(secret) > 8 and (at := text.rfind(secret[:8], -len(secret))) >= 0:
                text = text[:at] if secret.startswith(text[at:]) else text  # Cut by a size limit.
        return text
