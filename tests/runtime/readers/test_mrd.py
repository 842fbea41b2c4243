"""The wire format against the format's own library."""

import contextlib
import io
from dataclasses import replace

import ismrmrd
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ismrmrd.serialization import ProtocolSerializer
from support import as_stream, assert_images_show, decode, simulate

from flowinfer.runtime import FlowError, reconstruct
from flowinfer.runtime.readers.mrd_messages import CLOSE, Kind, Message, read_messages
from flowinfer.runtime.readers.mrd_stream import parameters_in
from flowinfer.runtime.writers.mrd import image_messages

TINY_STREAM = as_stream(
    replace(TINY := simulate(matrix=(3, 4, 2), frames=1, encodings=2, coils=2, rate=1)[0], blocks=TINY.blocks[1:])
)


def images_of(result):
    return decode(b"".join(map(bytes, [*image_messages(result), CLOSE])))


def test_a_stream_from_the_formats_library_is_read(scan, result):
    header, *readouts = decode(as_stream(scan))
    others = [
        "a remark",
        ismrmrd.Waveform.from_array(np.ones((2, 5), np.uint32)),
        ismrmrd.Image.from_array(np.ones((3, 4), np.float32)),
        np.ones((2, 3), np.complex64),
    ]
    stream = io.BytesIO()
    with ProtocolSerializer(stream) as writer:
        for item in [header, *others, *readouts[:70], *others, *readouts[70:]]:
            writer.serialize(item)
    kinds = [message.kind for message in read_messages(io.BytesIO(stream.getvalue()))]
    assert kinds[:6] == [Kind.HEADER, Kind.TEXT, Kind.WAVEFORM, Kind.IMAGE, Kind.NDARRAY, Kind.ACQUISITION]
    np.testing.assert_array_equal(reconstruct(io.BytesIO(stream.getvalue())).velocity, result.velocity)


def test_a_stream_that_is_cut_at_any_byte_is_refused():
    for length in range(len(TINY_STREAM)):
        with pytest.raises(FlowError, match="cut short"):
            list(read_messages(io.BytesIO(TINY_STREAM[:length])))


@settings(max_examples=400)
@given(
    st.lists(st.tuples(st.integers(0, len(TINY_STREAM) - 1), st.binary(min_size=1, max_size=8)), min_size=1, max_size=4)
)
def test_a_damaged_stream_gives_a_finite_result_or_a_refusal(damage):
    stream = bytearray(TINY_STREAM)
    for place, data in damage:
        stream[place : place + len(data)] = data
    with contextlib.suppress(FlowError):
        result = reconstruct(io.BytesIO(stream))
        assert np.isfinite(result.velocity).all()
        assert np.isfinite(result.affine).all()


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from(Kind), st.binary(max_size=400)), max_size=3))
def test_parsed_messages_are_exactly_the_bytes_that_came(parts):
    stream = b"".join(kind.to_bytes(2, "little") + body for kind, body in parts)
    parsed = b""
    with contextlib.suppress(FlowError):
        for message in read_messages(io.BytesIO(stream)):
            parsed += bytes(message)
    assert stream.startswith(parsed)


@pytest.mark.parametrize(
    "text",
    [
        b'{"version": "1.1.0", "parameters": {"venc": 80}}',
        b'{"venc": 80}',
        b'\xef\xbb\xbf {"Parameters": {"venc": 80}, "venc": 80}',
    ],
)
def test_parameters_count_however_the_json_nests_them(text):
    assert parameters_in(text) == {"venc": 80}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"{'venc': 80}", "not valid"),
        (b'[{"venc": 80}]', "must be an object"),
        (b'{"params": {"venc": 80}}', "unknown section"),
        (b'{"venc": 80, "parameters": {"venc": 150}}', "two different values"),
    ],
)
def test_unclear_parameters_are_refused(text, message):
    with pytest.raises(FlowError, match=message):
        parameters_in(text)


def test_parameters_after_the_readouts_are_not_dropped_in_silence():
    late = bytes(Message.of_text(Kind.TEXT, '{"venc": 80}')) + bytes(CLOSE)
    with pytest.raises(FlowError, match="too late"):
        reconstruct(io.BytesIO(TINY_STREAM.removesuffix(bytes(CLOSE)) + late))


def test_images_carry_geometry_timing_and_roles(scan, result):
    readout = scan.blocks[-1].head[0]
    for image in images_of(result):
        assert (image.data.shape, image.data.dtype) == ((1, 1, 24, 4), np.uint16)
        assert image.data.max() <= 4095
        np.testing.assert_allclose(image.field_of_view, [220, 200, 6.4], rtol=1e-5)
        np.testing.assert_allclose(
            image.position, readout["position"] + (image.slice - 5) * 6.4 * readout["slice_dir"], atol=1e-3
        )
        for name in ("read_dir", "phase_dir", "slice_dir"):
            np.testing.assert_allclose(getattr(image, name), readout[name], atol=1e-6)
        assert image.physiology_time_stamp[0] == image.phase * 150 / 2.5
        assert image.meta["DataRole"] == ("Image" if image.image_series_index == 1 else "Quantitative")


@pytest.mark.parametrize("factor", [0.1, 3.7, -3.7])
def test_stored_velocities_are_never_clipped(factor, result):
    faster = replace(result, velocity=factor * np.abs(result.velocity))
    images = images_of(faster)
    assert_images_show(images, faster)
    assert max(image.data.max() for image in images) <= 4095
