"""A timeline's loss and norms as a chart's points."""

from tensorblame.v1 import timeline_pb2 as api
from tensorblame.web.charts import Point


def curves(timeline: api.GetTimelineResponse) -> dict[str, list[Point]]:
    """By title. A point is bad if any rank has damage there."""
    found: dict[str, list[Point]] = {"loss": [], "gradient norm": [], "weight norm": []}
    for index, period in enumerate(timeline.periods):
        is_bad = any(band.conditions[index] == api.CONDITION_DAMAGED for band in timeline.bands)
        known = {field.name.replace("_", " "): value for field, value in period.ListFields()}
        for title, points in found.items():
            points.append(Point(period.first_step, period.last_step, known.get(title), is_bad))
    return found
