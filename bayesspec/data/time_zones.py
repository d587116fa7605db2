"""Convert Parquet's UTC timestamps to the time zone that the file's writer recorded, which determines their date."""

import base64
from collections.abc import Iterable
from contextlib import suppress

from bayesspec.data.sql.dialects import quote_sql_string

ZONED_TIMESTAMP_TYPE = "TIMESTAMP WITH TIME ZONE"


def parse_arrow_time_zones(schemas: Iterable[bytes]) -> dict[str, str]:
    """Return the time zone by column name from base64-encoded Arrow `schemas`, skipping unreadable ones.

    pandas, Polars and Arrow store such a schema in the metadata of a Parquet file.
    """
    from nanoarrow import ArrayStream
    from nanoarrow.ipc import InputStream

    time_zones: dict[str, str] = {}
    for schema in schemas:
        # nanoarrow's own exception class is private, and derives from RuntimeError.
        with suppress(RuntimeError, ValueError), InputStream.from_readable(base64.b64decode(schema)) as stream:
            time_zones |= {field.name: field.timezone for field in ArrayStream(stream).schema.fields if field.timezone}
    return time_zones


def build_local_timestamp_sql(timestamp_sql: str, time_zone: str) -> str:
    """Build DuckDB SQL that formats `timestamp_sql` in `time_zone` as Python does: `2026-01-31 09:00:00+01:00`.

    `time_zone` is an IANA name or an offset such as `+01:00`. The machine's own time zone has no effect.
    """
    if time_zone[0] in "+-":
        offset = f"CAST({quote_sql_string(time_zone[1:] + ':00')} AS INTERVAL)"
        local_time = f"(timezone('UTC', {timestamp_sql}) {time_zone[0]} {offset})"
    else:
        local_time = f"timezone({quote_sql_string(time_zone)}, {timestamp_sql})"
    offset_minutes = f"((epoch_ms({local_time}) - epoch_ms({timestamp_sql})) // 60000)"
    return f"CAST({local_time} AS VARCHAR) || printf('%+03d:%02d', {offset_minutes} // 60, ABS({offset_minutes}) % 60)"
