"""Images, documents, sound and video, as Converse's blocks."""

from __future__ import annotations

import re

from ...attachments import File, Image, as_base64
from ..wire import Json, Target

_OFFICE = "application/vnd.openxmlformats-officedocument"
_DOCUMENTS = {
    "application/pdf": "pdf",
    "application/msword": "doc",
    "application/vnd.ms-excel": "xls",
    f"{_OFFICE}.wordprocessingml.document": "docx",
    f"{_OFFICE}.spreadsheetml.sheet": "xlsx",
}
#: By a media type's two halves, Converse's name for it. Most are the second half itself.
_FORMATS = {
    "image": {name: name for name in ("png", "jpeg", "gif", "webp")} | {"jpg": "jpeg"},
    "audio": {name: name for name in ("mp3", "opus", "wav", "aac", "flac", "mp4", "ogg", "webm")}
    | {"mpeg": "mp3", "wave": "wav", "m4a": "m4a", "matroska": "mka"},
    "video": {name: name for name in ("mp4", "webm", "flv", "mpeg")}
    | {"quicktime": "mov", "matroska": "mkv", "ms-wmv": "wmv", "3gpp": "three_gp"},
}


class Media:
    """Makes the blocks of one request, in which no two documents may have one name."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._names: set[str] = set()

    def block(self, part: Image | File) -> Json:
        if part.url:
            raise self._target.cannot("an image or file by URL. Pass its bytes.")
        media_type, source = (part.media_type or "").lower(), {"bytes": as_base64(part)}
        if media_type in _DOCUMENTS:
            name = self._name(getattr(part, "name", None) or "")
            return {"document": {"format": _DOCUMENTS[media_type], "name": name, "source": source}}
        kind, _, subtype = media_type.partition("/")
        known = _FORMATS.get(kind, {}).get(subtype.removeprefix("x-"))
        if known is None:
            raise self._target.cannot(f"a file of the type {media_type[:100]}")
        return {kind: {"format": known, "source": source}}

    def _name(self, given: str) -> str:
        stem = " ".join(re.findall(r"[A-Za-z0-9()\[\]-]+", given))[:150].strip() or "document"
        name = f"{stem} ({len(self._names) + 1})" if stem in self._names else stem
        while name in self._names:
            name += "-"
        self._names.add(name)
        return name
