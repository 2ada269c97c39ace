"""What all of a broker's handlers share."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import attrs

from ..providers.provider import Provider
from .gate import Gate
from .held import HeldStreams
from .http.cors import Origins
from .http.monitor import Monitor
from .limits import Limits
from .metrics import Metrics
from .workload import Workload


@attrs.frozen(kw_only=True)
class Parts:
    models: Mapping[str, Provider]
    allowed_extra: Collection[str]
    origins: Origins
    limits: Limits
    gate: Gate
    workload: Workload
    monitor: Monitor
    held: HeldStreams
    metrics: Metrics
