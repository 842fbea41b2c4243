"""Scans and checks that several test files share."""

import io
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import ismrmrd
import numpy as np
from click.testing import CliRunner
from ismrmrd.serialization import ProtocolDeserializer
from scipy.spatial.transform import Rotation

from flowinfer.runtime import Geometry, KSpace
from flowinfer.runtime.data.readouts import Readouts
from flowinfer.runtime.readers.mrd_messages import CLOSE
from flowinfer.runtime.readers.mrd_stream import messages_from_scan
from flowinfer.train.simulation.aorta_scan import simulate_scan, standard_geometry
from flowinfer.train.simulation.coils import complex_noise
from flowinfer.train.simulation.protocol import Protocol

BIN = Path(sys.executable).parent


def simulate(thin=False, **choices):
    """The aorta phantom in a slab that is tilted and off centre; if ``thin``, its planes are 3 mm apart."""
    protocol = Protocol(**{"coils": 6} | choices)
    straight = standard_geometry(protocol.matrix, thin)
    tilt = Rotation.from_euler("xyz", [12, 4, -6], degrees=True).as_matrix()
    geometry = Geometry(straight.voxel_mm, straight.axes @ tilt.T, straight.centre_mm + np.array([2, -3, 4]))
    return simulate_scan(protocol, geometry)


def edited(scan, edit):
    """``scan`` with ``edit(head, data)`` applied to copies of its image readouts; it may return new ones."""
    noise, *blocks = scan.blocks
    head, data = (np.concatenate([getattr(block, part) for block in blocks]) for part in ("head", "data"))
    head, data = edit(head, data) or (head, data)
    head["active_channels"], head["number_of_samples"] = data.shape[1:]
    return replace(scan, blocks=[noise, Readouts(head, np.ascontiguousarray(data, np.complex64))])


def with_header(scan, old, new, count=-1):
    assert old.encode() in scan.header_xml
    return replace(scan, header_xml=scan.header_xml.replace(old.encode(), new.encode(), count))


def as_stream(scan):
    return b"".join(map(bytes, [*messages_from_scan(scan), CLOSE]))


def decode(stream):
    """The items of an MRD stream, as the format's own library reads them."""
    return list(ProtocolDeserializer(io.BytesIO(stream)).deserialize())


def assert_images_show(items, result):
    """MRD images hold the result's velocities, to within half a step of the stored pixels."""
    images = [item for item in items if isinstance(item, ismrmrd.Image)]
    frames, partitions = result.magnitude.shape[:2]
    assert len({(image.image_series_index, image.phase, image.slice) for image in images}) == len(images)
    assert len(images) == (1 + len(result.velocity)) * frames * partitions
    for image in images:
        if image.image_series_index > 1:
            slope, intercept = float(image.meta["RescaleSlope"]), float(image.meta["RescaleIntercept"])
            expected = result.velocity[image.image_series_index - 2, image.phase, image.slice]
            assert np.abs(slope * image.data[0, 0] + intercept - expected).max() <= 0.501 * slope


def assert_same_flow(result, expected, atol_cm_s=0.5):
    """Where there is signal; elsewhere the phase is arbitrary."""
    bright = expected.magnitude > 0.3 * np.median(expected.magnitude)
    np.testing.assert_allclose(result.velocity[:, bright], expected.velocity[:, bright], atol=atol_cm_s)
    np.testing.assert_allclose(result.affine, expected.affine, atol=1e-4)


def run(main, *arguments):
    """A command, in this process."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def assert_refused(finished, message):
    assert finished.exit_code == 1
    assert message in finished.stderr
    assert finished.stderr.count("\n") == 1


def with_parameters(scan, **values):
    """With more user parameters in the header."""
    entries = "".join(
        f"<userParameterString><name>{name}</name><value>{value}</value></userParameterString>"
        for name, value in values.items()
    )
    if b"<userParameters/>" in scan.header_xml:
        return with_header(scan, "<userParameters/>", f"<userParameters>{entries}</userParameters>")
    return with_header(scan, "</userParameters>", f"{entries}</userParameters>")


def with_section(scan, xml):
    return with_header(scan, "</ismrmrdHeader>", f"{xml}</ismrmrdHeader>")


def from_images(images, geometry=None, frame_ms=50):
    """A fully sampled scan of ``images (V, T, Z, Y, X)`` with one coil, made by NumPy's own FFT."""
    axes = (3, 4, 5)
    kspace = np.fft.fftshift(np.fft.fftn(np.fft.ifftshift(images[:, :, None], axes), axes=axes, norm="ortho"), axes)
    kspace += 1e-6 * complex_noise(kspace.shape, np.random.default_rng(0))  # Exact zeros would count as not acquired.
    mask = np.ones(images.shape[2:4], bool)
    return KSpace(kspace.astype(np.complex64), mask, geometry or Geometry(), frame_ms).as_raw_scan()


def write_case(folder, kspace, maps, roi, params, masks):
    """A challenge case, as MATLAB v7.3 stores it. ``masks`` are ``(T, Z, Y)`` by rate; None means the full scan."""

    def save(name, values):
        if np.iscomplexobj(values):
            values = values.astype(np.complex64).view([("real", "f4"), ("imag", "f4")])
        with h5py.File(folder / f"{name}.mat", "w", userblock_size=512) as file:
            file[name.rstrip("0123456789")] = values

    folder.mkdir(parents=True)
    for rate, mask in masks.items():
        if mask is None:
            save("kdata_full", kspace)
        else:
            save(f"usmask_ktGaussian{rate}", mask := mask[None, :, None, :, :, None].astype(np.float32))
            save(f"kdata_ktGaussian{rate}", kspace * mask)
    save("coilmap", maps)
    save("segmask", roi.astype(np.uint8))
    (folder / "params.csv").write_text(params)
