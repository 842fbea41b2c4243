"""Flow numbers and curves as CSV."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from flowinfer.runtime.flow.cautions import NUMBERS
from flowinfer.runtime.flow.quantities import Flow
from flowinfer.runtime.flow.vessels import Vessel
from flowinfer.runtime.system.spreadsheet import write_csv

POINT_COLUMNS = ("point_l_mm", "point_p_mm", "point_s_mm")
NORMAL_COLUMNS = ("normal_l", "normal_p", "normal_s")
UNCERTAINTY = "_sd"
"""The ending of the column that holds a number's standard deviation."""
NOT_MEASURED = "not measured"
COLUMNS = (
    "scan",
    "vessel",
    *POINT_COLUMNS,
    *NORMAL_COLUMNS,
    *(name + ending for name in NUMBERS for ending in ("", UNCERTAINTY)),
    "planes",
    "scatter_percent",
    "conservation",
    "warnings",
    "picture",
)

Row = Mapping[str, object]


def flow_numbers(flow: Flow) -> dict[str, float]:
    """Return the numbers of a measurement, its plane, and the numbers' uncertainties, by column."""
    return (
        flow.summary()
        | dict(zip(NORMAL_COLUMNS, flow.normal.tolist(), strict=True))
        | dict(zip(POINT_COLUMNS, flow.centre_mm.tolist(), strict=True))
        | {name + UNCERTAINTY: value for name, value in flow.uncertainty.items()}
    )


def vessel_row(scan: str, vessel: Vessel, picture: str = "") -> Row:
    flow = vessel.flow
    return {
        "scan": scan,
        "vessel": vessel.name,
        **flow_numbers(flow),
        "planes": len(flow.plane_flows_ml_s),
        "scatter_percent": 100 * flow.scatter,
        "conservation": flow.conservation,
        "warnings": "; ".join(flow.warnings),
        "picture": picture,
    }


def failure_row(scan: str, vessel: str, reason: str) -> Row:
    """Return a row without numbers, so that what was asked for and failed is not missed in the table."""
    return {"scan": scan, "vessel": vessel, "warnings": f"{NOT_MEASURED}: {reason}"}


def write_table(rows: Sequence[Row], path: Path) -> None:
    write_csv(path, [COLUMNS, *([row.get(name, "") for name in COLUMNS] for row in rows)])


def write_summary(flow: Flow, path: Path) -> None:
    """Write one measurement's numbers, and nothing but numbers."""
    numbers = flow_numbers(flow)
    # A program that reads every cell as a number needs "nan" where the table has an empty cell.
    write_csv(path, [numbers, ["nan" if math.isnan(value) else value for value in numbers.values()]])


def write_curve(flow: Flow, path: Path) -> None:
    curves = (flow.times_ms, flow.flow_ml_s, flow.peak_velocities_cm_s)
    rows = zip(*(curve.astype(float).tolist() for curve in curves), strict=True)
    write_csv(path, [("time_ms", "flow_ml_s", "peak_velocity_cm_s"), *rows])
