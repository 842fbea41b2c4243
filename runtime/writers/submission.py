"""The files that the CMRx4DFlow challenge scores: the images within the case's segmentation, and the time taken."""

from pathlib import Path

import numpy as np

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.writers.formats import submission_names


def write_submission(result: Result, folder: Path) -> None:
    case = result.acquired.case if result.acquired else None
    if case is None or case.roi is None:
        raise FlowError("--format submission needs a challenge case with its segmask.mat")
    images_name, time_name = submission_names(case.label)
    points = np.nonzero(case.roi & (result.images != 0))
    np.savez_compressed(
        folder / images_name,
        coords=np.stack(points, 1, dtype=np.int32),
        data=result.images[points],
        shape=np.array(result.images.shape, np.int64),
    )
    (folder / time_name).write_text(f"recontime\n{sum(result.timings_s.values()):.3f}\n")
