"""From a row to its request: the prompt, and the row's own attachments."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ...attachments import File, Image, attach, is_url
from ...errors import ConfigError
from ...messages import Message
from ...request import RequestLike
from .template import Template

MAX_ATTACHMENT = 50 * 2**20


class Prompts:
    """A relative path in `attachments` starts at the working directory, or beside `source`."""

    def __init__(self, prompt: str, attachments: Sequence[str], source: str) -> None:
        self._prompt = Template(prompt, constant=bool(attachments))
        self._attachments = [Template(text, constant=True) for text in attachments]
        self._folder = os.path.dirname(source)
        #: The placeholders as they were typed, by their folded names.
        self.names = dict(self._prompt.names)
        for text, template in zip(attachments, self._attachments):
            self.names.update(template.names)
            if not template.names and not is_url(text):
                self._locate(text, ' For a column, write --attach "{column}".')
        if not self.names:
            raise ConfigError("the prompt or --attach needs a placeholder, such as {text}")

    def request(self, values: Mapping[str, Any]) -> RequestLike:
        named = [each for each in self._attachments if not (each.names and each.is_empty(values))]
        text = self._prompt.fill(values, even_empty=any(each.names for each in named))
        parts = [self._load(each.fill(values, even_empty=True).strip()) for each in named]
        return [Message("user", [text, *parts])] if parts else text

    def _load(self, name: str) -> Image | File:
        if is_url(name):
            return attach(name)
        path = self._locate(name)
        if os.path.getsize(path) > MAX_ATTACHMENT:
            raise ConfigError(f"{name} is over the limit of {MAX_ATTACHMENT >> 20} MiB")
        # By its bytes, not its name: a stranger's cell must not send our keys or code to a vendor.
        try:
            data = File(path).data or b""
            kind = File(data).media_type or ""
        except ConfigError as error:
            raise ConfigError(f"cannot attach {name}: {error}") from None
        if kind.startswith("image/"):
            return Image(data)
        if kind != "application/pdf":
            raise ConfigError(f"cannot attach {name}: it is not an image or a PDF")
        return File(data, name=os.path.basename(path))

    def _locate(self, name: str, advice: str = "") -> str:
        for spelling in name, name.replace("\\", "/"):
            places = spelling, os.path.join(self._folder, spelling)
            found = list(filter(os.path.isfile, places))
            if len(found) == 2 and not os.path.samefile(*found):
                raise ConfigError(
                    f"{name} is both here and in {self._folder}. Give its whole path."
                )
            if found:
                return found[0]
        raise ConfigError(f"cannot attach {name[:200]}: there is no such file.{advice}")
