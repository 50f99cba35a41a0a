"""The report of a run, a sweep or a replay: one HTML page, its PNGs, and a trace for Perfetto."""
