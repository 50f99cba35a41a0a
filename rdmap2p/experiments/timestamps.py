"""A column of times as programs and spreadsheets write them. What is ambiguous is refused."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import math
import re
from array import array

_UNITS = {"ms": 1e-3, "us": 1e-6, "ns": 1e-9}
# Seconds since 1970 stay below this until the year 5138, so larger numbers have a finer unit.
_EPOCH_LIMIT = 1e11
_DAY = 86_400

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_GROUPED = re.compile(
    r"\d{1,3}(?P<mark>[,.' _])\d{3}((?P=mark)\d{3})*(?P<tail>(?!(?P=mark))[.,]\d+)?"
)
_CLOCK = (
    r"(?P<hour>\d+):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))? *(?P<half>[ap]m)? *"
    r"(?:z|utc|gmt)? *(?:(?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?"
)
_MOMENT = re.compile(rf"(?:(?P<date>.+?)(?:t|,? +|_))??{_CLOCK}", re.IGNORECASE | re.ASCII)
_NAMED_MONTHS = [f"{day} %Y" for day in ("%d %b", "%d %B", "%b %d", "%B %d")] + ["%d %b %y"]
_HINT = "use seconds, or a date and time such as 2024-05-10 09:30:00.25"


def _days(text: str) -> dict[str, int]:
    """The day that `text` means in each order of day and month in which it is a date."""
    parts = re.split(r"[-/., ]+", text.strip(" ,."))
    days = {}
    if len(parts) == 3 and all(part.isdigit() for part in parts):
        a, b, c = map(int, parts)
        year = c + 2000 if c < 100 else c
        readings = {"dmy": (year, b, a), "mdy": (year, a, b)}
        for order, reading in readings.items():
            with contextlib.suppress(ValueError, OverflowError):
                days[order] = datetime.date(*((a, b, c) if a > 999 else reading)).toordinal()
        return days
    for layout in _NAMED_MONTHS:
        with contextlib.suppress(ValueError):
            day = datetime.datetime.strptime(" ".join(parts[-3:]), layout).toordinal()
            return {"dmy": day, "mdy": day}
    return {}


class Timestamps:
    """Collects the cells of one column. Its methods raise ValueError with the remedy."""

    def __init__(self, unit: str | None, date_order: str | None, *, decimal_comma: bool) -> None:
        self._unit = unit
        # In 1,185 (or 1.185, where commas are decimal) only other cells can tell what the mark is.
        self._doubtful_mark = "." if decimal_comma else ","
        self._doubtful: list[tuple[int, str]] = []
        self._marks: dict[str, str] = {}
        self._kind: str | None = None
        self._values = array("d")  # numbers, or seconds into a day
        self._dates: dict[str, int] = {}  # each spelling of a date, numbered
        self._date_of = array("L")  # for each value
        self._orders = {date_order} if date_order else {"dmy", "mdy"}

    def add(self, cell: str) -> None:
        cell = re.sub(r"\s", " ", cell).strip("'= \"")
        if moment := ":" in cell and _MOMENT.fullmatch(cell):
            kind = "date" if moment["date"] else "time of day"
            value = self._clock(moment)
        else:
            kind, value = "number", self._number(cell)
        if kind != (self._kind or kind):
            raise ValueError(f"earlier rows have a {self._kind} there; use one form throughout")
        if moment and moment["date"]:
            self._date_of.append(self._date(moment["date"]))
        self._kind = kind
        self._values.append(value)

    def _number(self, cell: str) -> float:
        grouped = _GROUPED.fullmatch(cell) if cell[:1] != "0" else None
        if grouped and (grouped[2] or grouped["tail"] or grouped["mark"] not in ".,"):
            self._marks[grouped["mark"]] = "thousands"
            cell = cell.replace(grouped["mark"], "")
        elif grouped and grouped["mark"] == self._doubtful_mark:
            self._doubtful.append((len(self._values), cell))
        elif self._doubtful_mark in cell:
            self._marks[self._doubtful_mark] = "fraction"
        cell = cell.replace(",", ".")
        if not _NUMBER.fullmatch(cell) or not math.isfinite(value := float(cell)):
            raise ValueError(_HINT if cell else "fill it in, or remove the row")
        if re.fullmatch(r"\d\.\d{1,5}E\+(09|1\d)", cell):
            raise ValueError("a spreadsheet rounded it; format the column as a plain number")
        return value

    def _clock(self, moment: re.Match[str]) -> float:
        if not moment["date"] and not moment["second"]:
            raise ValueError(f"that is hours or minutes; {_HINT}")
        hour = int(moment["hour"])
        if hour > 24 and moment["date"]:
            raise ValueError(_HINT)
        if moment["half"]:
            hour = hour % 12 + 12 * (moment["half"].lower() == "pm")
        zone = 60 * int(moment["zone_hours"] or 0) + int(moment["zone_minutes"] or 0)
        minutes = 60 * hour + int(moment["minute"]) + (zone if moment["sign"] == "-" else -zone)
        return 60 * minutes + float((moment["second"] or "0").replace(",", "."))

    def _date(self, text: str) -> int:
        if text not in self._dates:
            if not (orders := self._orders & _days(text).keys()):
                raise ValueError(f"{text} is not a date like those before it; {_HINT}")
            self._orders = orders
            self._dates[text] = len(self._dates)
        return self._dates[text]

    def _day_offsets(self) -> list[int]:
        readings = []
        for order in self._orders:
            days = [_days(text)[order] for text in self._dates]
            readings.append([day - days[0] for day in days])
        if readings[0] != readings[-1]:
            example = list(self._dates)[-1]
            raise ValueError(f"{example} is day first or month first; give --date-order dmy or mdy")
        return readings[0]

    def seconds(self) -> list[float]:
        """Each time's seconds after the earliest, sorted."""
        if not self._values:
            raise ValueError("it holds no requests; check the file")
        values, scale = list(self._values), 1.0
        meaning = self._marks.get(self._doubtful_mark)
        for index, cell in self._doubtful:
            if meaning is None:
                raise ValueError(f"{cell} is a fraction or thousands; save it without separators")
            if meaning == "thousands":
                values[index] = float(cell.replace(self._doubtful_mark, ""))
        if self._kind == "date":
            days = self._day_offsets()
            values = [v + _DAY * days[d] for v, d in zip(values, self._date_of, strict=True)]
        elif self._kind == "time of day":
            if any(early - late > _DAY / 2 for early, late in itertools.pairwise(values)):
                raise ValueError("its times of day pass midnight; add the dates")
        elif self._unit:
            scale = _UNITS[self._unit]
        else:
            while min(values) * scale > _EPOCH_LIMIT:
                scale /= 1000
        values.sort()
        return [(value - values[0]) * scale for value in values]
