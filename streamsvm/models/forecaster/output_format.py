"""The data frame library and the time type of a history, in which `forecast_many` returns its result."""

import datetime
import math
import zoneinfo
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw

from streamsvm.preprocessing.frames import unwrap_scalar


class OutputFormat(NamedTuple):
    """The types in which the last rows came."""

    library: str | None = None  # That of the last learned data frame.
    time_type: str = "datetime"  # Or "date", "integer" or "float".
    time_zone: str | None = None  # An IANA name.
    time_unit: str = "us"

    def with_time_value(self, value: Any) -> OutputFormat:
        """Return the format with the type of the time `value`."""
        value = unwrap_scalar(value)
        if isinstance(value, Real):
            return self._replace(time_type="float" if value % 1 else "integer", time_zone=None)
        time_zone = getattr(value, "tzinfo", None)
        return self._replace(
            time_type="date" if type(value) is datetime.date else "datetime",
            time_zone="UTC" if time_zone is datetime.UTC else getattr(time_zone, "key", None),
        )

    def with_frame(self, frame: Any, time_column: Any) -> OutputFormat:
        """Return the format with the library of the Narwhals `frame`, and the unit of its `time_column`."""
        time_unit = getattr(frame.schema.get(time_column), "time_unit", self.time_unit)
        return self._replace(library=str(frame.implementation), time_unit=time_unit)

    def localize_date(self, date: datetime.datetime) -> datetime.datetime:
        """Return a decoded `date`, which is naive if it is in UTC, in the history's time zone."""
        if self.time_zone is None:
            return date
        return date.replace(tzinfo=date.tzinfo or datetime.UTC).astimezone(zoneinfo.ZoneInfo(self.time_zone))

    def convert_time(self, time: Any) -> Any:
        """Convert a datetime or a float to the type of the history's times."""
        if isinstance(time, datetime.datetime):
            return time.date() if self.time_type == "date" else time
        return round(time) if self.time_type == "integer" and math.isclose(time, round(time)) else time

    def build_table(self, columns: Mapping[Any, Sequence[Any]], time_name: Any) -> Any:
        """Return `columns` as a data frame of the library, or as a list of dicts if there is none."""
        if self.library is None:
            return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        frame = nw.from_dict(dict(columns), backend=nw.Implementation.from_string(self.library))  # type: ignore[arg-type]
        if isinstance(dtype := frame.schema[time_name], nw.Datetime):
            frame = frame.with_columns(frame[time_name].cast(nw.Datetime(self.time_unit, dtype.time_zone)))  # type: ignore[arg-type]
        return frame.to_native()

    def to_state(self) -> dict[str, Any]:
        """Return the fields under their stored key."""
        return {"output_format": [self.library, self.time_type, self.time_zone, self.time_unit]}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> OutputFormat:
        """Build the format from the result of `to_state`."""
        return cls(*state["output_format"])
