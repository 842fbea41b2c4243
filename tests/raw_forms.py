"""The same fully sampled scan of ``X, Y, Z``, as scanners and converters write it. Each form changes one thing."""

from dataclasses import replace

import ismrmrd
import numpy as np
from support import edited, with_header, with_parameters

from flowinfer.runtime.data.fourier import resize_centred, to_image, to_kspace
from flowinfer.runtime.data.readouts import Readouts, flag_mask
from flowinfer.train.simulation.coils import complex_noise

X, Y, Z = 12, 20, 7


def with_encoded_space(scan, **sizes):
    """The header with a larger encodedSpace at the same voxel size."""
    header = ismrmrd.xsd.CreateFromDocument(scan.header_xml)
    space = header.encoding[0].encodedSpace
    for axis, size in sizes.items():
        setattr(
            space.fieldOfView_mm, axis, getattr(space.fieldOfView_mm, axis) * size / getattr(space.matrixSize, axis)
        )
        setattr(space.matrixSize, axis, size)
    return replace(scan, header_xml=ismrmrd.xsd.ToXML(header).encode())


def oversample(head, data):
    head["center_sample"] = X
    return head, to_kspace(resize_centred(to_image(data, (2,)), (2 * X,), (2,)), (2,))


def shuffle(head, data):
    order = np.random.default_rng(0).permutation(len(head))
    return head[order], data[order]


def repeat_with_opposite_errors(head, data):
    error = complex_noise(data[:99].shape, np.random.default_rng(0))
    return np.concatenate([head, head[:99]]), np.concatenate([data[:99] + error, data[99:], data[:99] - error])


def add_discarded_samples(head, data):
    head["discard_pre"], head["discard_post"], head["center_sample"] = 3, 1, head["center_sample"] + 3
    return head, np.pad(data, [(0, 0), (0, 0), (3, 1)], constant_values=1e3)


def reverse_alternate_lines(head, data):
    head["flags"][::2] |= flag_mask(ismrmrd.ACQ_IS_REVERSE)
    head["center_sample"][::2] = data.shape[2] - 1 - head["center_sample"][::2]
    head["discard_pre"][::2], head["discard_post"][::2] = (
        head["discard_post"][::2].copy(),
        head["discard_pre"][::2].copy(),
    )
    data[::2] = data[::2, :, ::-1].copy()


def mirror(head, data):
    for counter, size in (("kspace_encode_step_1", Y), ("kspace_encode_step_2", Z)):
        head["idx"][counter] = (2 * (size // 2) - head["idx"][counter].astype(int)) % size
    return head, np.roll(data[..., ::-1], 1, 2)


def shift_line_numbers(head, data):
    head["idx"]["kspace_encode_step_1"] += 5


def with_other_readouts(scan):
    others = [Readouts.of(np.full((2, 3, 50), 1e3)) for _ in range(8)]
    for block, flag in zip(others, (23, 24, 26, 27, 28, 29, 30, 31), strict=True):
        block.head["flags"] = flag_mask(flag)
    return replace(scan, blocks=[*others[:4], *scan.blocks[1:], *others[4:], scan.blocks[0]])


def count_in_contrast(scan):
    def move(head, data):
        head["idx"]["contrast"], head["idx"]["set"] = head["idx"]["set"].copy(), 0

    return with_header(with_header(edited(scan, move), "<set>", "<contrast>"), "</set>", "</contrast>")


def count_in_segment(scan):
    def move(head, data):
        head["idx"]["segment"], head["idx"]["set"] = head["idx"]["set"].copy(), 0

    return with_header(with_header(edited(scan, move), "<set>", "<segment>"), "</set>", "</segment>")


def number_true_segments(head, data):
    head["idx"]["segment"] = head["idx"]["kspace_encode_step_1"] % 4


def flag_reference_lines(head, data):
    central = np.abs(head["idx"]["kspace_encode_step_1"].astype(int) - Y // 2) < 3
    head["flags"][central] |= np.where(head["idx"]["kspace_encode_step_1"][central] % 2, flag_mask(20), flag_mask(21))


def add_lines_outside(head, data):
    extra = head[:40].copy()
    extra["idx"]["kspace_encode_step_1"] = 200
    return np.concatenate([extra, head]), np.concatenate([data[:40] + 1, data])


def with_separate_reference(scan):
    lines = Readouts.of(np.full((9, 6, 8), 50))
    lines.head["flags"], lines.head["idx"]["kspace_encode_step_1"] = flag_mask(20), range(9)
    return replace(scan, blocks=[scan.blocks[0], lines, *scan.blocks[1:]])


def with_another_noise_scan(scan):
    """Half as many readouts, twice as long, at another dwell time."""
    noise = Readouts.of(3 * np.concatenate(np.split(scan.blocks[0].data, 2), 2))
    noise.head["flags"], noise.head["sample_time_us"] = flag_mask(19, 29), 5
    return replace(scan, blocks=[noise, *scan.blocks[1:]])


def gate_retrospectively(scan, running_clock=True):
    """Beats of varying length that each see all frames, and a premature one of rubbish. ``idx.phase`` is of no use."""

    def stamp(head, data):
        rng, frames = np.random.default_rng(0), head["idx"]["phase"].max() + 1
        lengths = rng.integers(330, 390, 12) if running_clock else np.full(12, 360)
        beat, rubbish = rng.choice(np.delete(range(11), 5), len(head)), slice(0, 60 * running_clock)
        lengths[5] = 200 if running_clock else 360
        place = (head["idx"]["phase"] + rng.uniform(0.1, 0.9, len(head))) / frames
        head, data = np.concatenate([head[rubbish], head]), np.concatenate([data[rubbish] + 9, data])
        beat, place = np.r_[0 * beat[rubbish] + 5, beat], np.r_[place[rubbish], place]
        since = head["physiology_time_stamp"][:, 0] = (place * lengths[beat]).astype(int)
        head["acquisition_time_stamp"] = running_clock * (10**7 + np.cumsum(lengths)[beat] - lengths[beat] + since)
        head["idx"]["phase"] = since // 17
        return head, data

    return with_parameters(edited(scan, stamp), RetroGatedImages="3.0")


def with_vendor(scan, name):
    vendor = f"<acquisitionSystemInformation><systemVendor>{name}</systemVendor></acquisitionSystemInformation>"
    return with_header(scan, "<experimentalConditions>", f"{vendor}<experimentalConditions>")


def as_siemens(scan):
    return with_vendor(edited(scan, mirror), "SIEMENS")


def with_wrong_siemens_centre(scan):
    def state_centre(head, data):
        head["idx"]["user"][:, 5] = Y // 2

    return with_header(edited(as_siemens(scan), state_centre), "<center>10<", "<center>13<")


def scaled(factor):
    return lambda scan: edited(scan, lambda head, data: (head, data * np.float32(factor)))


def editing(edit):
    return lambda scan: edited(scan, edit)


STAGES = [
    {
        "oversampling": lambda scan: with_encoded_space(edited(scan, oversample), x=2 * X),
        "oversampling that the header omits": editing(oversample),
        "oversampling that is already removed": lambda scan: with_encoded_space(scan, x=2 * X),
    },
    {"Siemens": as_siemens},
    {"discarded samples": editing(add_discarded_samples)},
    {"reversed readouts": editing(reverse_alternate_lines)},
    {"embedded reference lines": editing(flag_reference_lines)},
    {"another centre": lambda scan: with_header(edited(scan, shift_line_numbers), "<center>10<", "<center>15.0<")},
    {"lines outside the matrix": editing(add_lines_outside)},
    {
        "encodings in contrast": count_in_contrast,
        "encodings in segment": count_in_segment,
        "true segments": editing(number_true_segments),
    },
    {
        "retrospective gating": gate_retrospectively,
        "retrospective gating without a running clock": lambda scan: gate_retrospectively(scan, False),
    },
    {"any order": editing(shuffle)},
    {"tiny signal": scaled(1e-9), "huge signal": scaled(1e7)},
    {"another noise scan": with_another_noise_scan},
    {"separate reference lines": with_separate_reference},
    {"other readouts, and noise last": with_other_readouts},
    {"directions in capitals": lambda scan: with_header(scan, "read,phase,slice", " READ , Phase;slice ")},
    {
        "VENC as long": lambda scan: with_header(
            with_header(scan, "ParameterDouble", "ParameterLong"), ">150.0<", ">150<"
        )
    },
    {"unknown elements and a NUL": lambda scan: with_header(scan, "</ismrmrdHeader>", "<odd/></ismrmrdHeader>\0")},
]
"""Any one form of each can be combined with the others', in this order."""
FORMS = {name: form for stage in STAGES for name, form in stage.items()} | {
    "a matrix size that is nearly whole": lambda scan: with_header(scan, "<z>7</z>", "<z>6.9996</z>"),
    "a wrong centre": with_wrong_siemens_centre,
    "frames by time stamp only": editing(lambda head, data: head["idx"]["phase"].fill(0)),
}
