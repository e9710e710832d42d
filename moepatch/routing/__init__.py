"""See and steer how a model routes: load statistics, routing replay and training controls.

Each tool is attached to one model, works with or without `moepatch.apply()`, and returns a handle that removes it.
"""

from moepatch.routing.callback import LoadCallback
from moepatch.routing.config import RoutingConfig
from moepatch.routing.controls import Controls, configure
from moepatch.routing.load import Load
from moepatch.routing.monitor import LoadMonitor
from moepatch.routing.report import LoadReport
from moepatch.routing.tape import Recording, Replay, record, replay

__all__ = [
    "Controls",
    "Load",
    "LoadCallback",
    "LoadMonitor",
    "LoadReport",
    "Recording",
    "Replay",
    "RoutingConfig",
    "configure",
    "record",
    "replay",
]
