"""The time zone of a column whose cells have UTC offsets."""

import zoneinfo

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray

# An alias of UTC. It marks a column whose offsets fit no single zone, so that it has no local midnight.
MIXED_ZONE = "Etc/GMT0"
_SAMPLE_SIZE = 16


def infer_time_zone(utc_times: np.ndarray, offsets: FloatArray) -> str:
    """Return a zone in which each of `utc_times` has its offset in `offsets`, in seconds.

    All such zones give the same local times.
    """
    if (offsets == offsets[0]).all():
        hours, minutes = divmod(int(abs(offsets[0])) // 60, 60)
        return f"{'-' if offsets[0] < 0 else '+'}{hours:02}:{minutes:02}" if offsets[0] else "UTC"
    times = pd.DatetimeIndex(utc_times, tz="UTC")
    sample = [(times[index].to_pydatetime(), offsets[index]) for index in _sample_indices(offsets)]
    for name in sorted(zoneinfo.available_timezones() - {"localtime"}):
        zone = zoneinfo.ZoneInfo(name)
        if all(time.astimezone(zone).utcoffset().total_seconds() == offset for time, offset in sample):
            local_times = times.tz_convert(zone).tz_localize(None).to_numpy()
            if np.array_equal((local_times - utc_times) / np.timedelta64(1, "s"), offsets):
                return name
    return MIXED_ZONE


def _sample_indices(offsets: FloatArray) -> np.ndarray:
    return np.unique(offsets, return_index=True)[1][:_SAMPLE_SIZE]


def localize_times(local_times: pd.Series, zone: object) -> pd.Series:
    """Localize naive `local_times` to `zone`. A repeated hour is its first occurrence; a skipped one moves forward."""
    is_summer_time = np.ones(len(local_times), bool)
    return local_times.dt.tz_localize(zone, ambiguous=is_summer_time, nonexistent="shift_forward")
