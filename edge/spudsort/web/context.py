"""The daemon objects that HTTP handlers may access. The valve client is deliberately excluded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from spudsort.config.site import Site
from spudsort.daemon.command_handlers import CommandTable
from spudsort.daemon.recent_tubers import RecentTuberBuffer
from spudsort.daemon.runtime_stats import RuntimeStats
from spudsort.daemon.sample_collector import SampleCollector
from spudsort.daemon.settings_resolver import SettingsResolver
from spudsort.daemon.settings_store import SettingsStore
from spudsort.daemon.teaching_session import TeachingSession
from spudsort.records.recorder import Recorder
from spudsort.records.report_queries import CorruptDatabaseError
from spudsort.web.live_view import LiveViewRenderer

ResultT = TypeVar("ResultT")


@dataclass(frozen=True, slots=True)
class WebContext:
    site: Site
    stats: RuntimeStats
    recent_tubers: RecentTuberBuffer
    live_view: LiveViewRenderer
    store: SettingsStore
    resolver: SettingsResolver
    recorder: Recorder
    commands: CommandTable
    teaching_session: TeachingSession
    sample_collector: SampleCollector

    def read_records(self, query: Callable[..., ResultT], *arguments: object, **options: object) -> ResultT:
        """Call `query` with the database path and `arguments`. On corruption, request an integrity check."""
        try:
            return query(self.recorder.path, *arguments, **options)
        except CorruptDatabaseError:
            self.recorder.request_integrity_check()
            raise
