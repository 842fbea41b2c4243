import signal
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from serving import END, config, error_of, read_to_end, serve, text, wait_for
from support import BIN, as_stream, assert_images_show, decode, edited, simulate, with_header

from flowinfer.gadgets.server.memory_gate import MemoryGate
from flowinfer.runtime import reconstruct
from flowinfer.runtime.readers.mrd_messages import Kind, Message
from flowinfer.runtime.readers.mrd_stream import messages_from_scan
from flowinfer.train.simulation.protocol import Pattern


@pytest.fixture
def serves_correctly(scan, result):
    return lambda server: assert_images_show(decode(server.exchange(config() + as_stream(scan))), result)


@pytest.mark.parametrize("name", ["flow", "flow.xml", "default.xml", "invertcontrast"])
def test_served_velocities_equal_offline_ones(name, server, scan, result):
    before = server.kept()
    assert_images_show(decode(server.exchange(config(name) + as_stream(scan))), result)
    wait_for(lambda: server.kept() <= before)


def test_a_settings_file_and_the_corrections_apply_on_the_server(tmp_path):
    scan, _ = simulate(matrix=(12, 20, 7), frames=6, pattern="full", rate=1, offset_cm_s=5, peak_cm_s=200)
    scan = with_header(scan, "<name>V", "<name>Other")
    (tmp_path / "site.toml").write_text('venc = 100\ndirections = "FH, ap, -RL"')
    expected = reconstruct(scan, settings=tmp_path / "site.toml")
    assert [entry["applied"] for entry in expected.attributes["corrections"]] == [False, True, True]
    with serve(tmp_path, "--settings", tmp_path / "site.toml") as server:
        assert_images_show(decode(server.exchange(as_stream(scan))), expected)


def test_a_peers_saved_venc_does_not_overrule_the_header(server, scan):
    saved = text(Kind.CONFIG_TEXT, '<configuration><property name="venc" value="80"/></configuration>')
    assert "the header states 150" in error_of(server.exchange(saved + as_stream(scan)))


@pytest.mark.parametrize("message", ['{"venc": 80}', '{"Parameters": {"VENC": "0.8 m/s"}}'])
def test_a_venc_counts_however_the_json_nests_it(message, server, scan):
    reply = decode(server.exchange(config() + text(Kind.TEXT, message) + as_stream(scan)))
    assert_images_show(reply, reconstruct(scan, venc=80))


def test_parameters_that_come_too_late_are_refused_and_the_scan_is_kept(server, scan, result):
    late = as_stream(scan).removesuffix(END) + text(Kind.TEXT, '{"venc": 80}') + END
    error = error_of(server.exchange(config() + late))
    assert "after the first readout" in error
    np.testing.assert_array_equal(reconstruct(server.kept_file(error)).velocity, result.velocity)


def test_parameters_come_from_the_chain_the_header_and_the_message(server, scan):
    stated = "<userParameterString><name>venc</name><value>70</value></userParameterString></userParameters>"
    in_header = with_header(scan, "</userParameters>", stated)
    in_message = replace(
        in_header, parameters={"venc": "90", "directions": "", "config": "flow-cg-sense", "other": True}
    )
    assert_images_show(decode(server.exchange(config() + as_stream(in_header))), reconstruct(scan, venc=70))
    assert_images_show(
        decode(server.exchange(config() + as_stream(in_message))), reconstruct(scan, venc=90, model="cg-sense")
    )
    assert_images_show(
        decode(server.exchange(config("magnitude") + as_stream(scan))), reconstruct(scan, directions="none")
    )


@pytest.mark.parametrize(
    ("start", "parameters", "message"),
    [
        (config("flwo"), {}, "did you mean 'flow'"),
        (config("../chains/flow.xml"), {}, "unknown chain"),
        (config(), {"model": "/tmp/any.onnx"}, "unknown model"),
        (config(), {"coilmaps": "/tmp/any.npy"}, "cannot name a file"),
        (config() + text(Kind.TEXT, "{'venc': 80}"), {}, "JSON"),
        (config(), {"venc": 1.5}, "looks like m/s"),
        (config(), {"venc": [{}]}, "VENC must be"),
        (config() + text(Kind.TEXT, '{"parameters": '), {}, "JSON"),
        (text(Kind.CONFIG_TEXT, "<configuration><stream/></configuration>"), {}, "only properties"),
        (text(Kind.CONFIG_TEXT, '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>'), {}, "entities"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_scan_is_kept_whole(start, parameters, message, server, scan, result):
    error = error_of(server.exchange(start + as_stream(replace(scan, parameters=parameters))))
    assert message in error
    kept = server.kept_file(error)
    assert (kept.stat().st_mode & 0o777, kept.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    np.testing.assert_array_equal(reconstruct(kept).velocity, result.velocity)


def test_the_log_has_one_line_for_a_scan_and_no_patient_details(server, scan):
    named = with_header(
        scan, "<encoding>", "<subjectInformation><patientName>Secret</patientName></subjectInformation><encoding>"
    )
    error = error_of(server.exchange(config() + as_stream(replace(named, parameters={"directions": "Secret"}))))
    name = server.kept_file(error).stem
    wait_for(lambda: name in server.log())
    assert sum(name in line for line in server.log().splitlines()) == 1
    assert "secret" not in server.log().lower()


def test_connections_without_data_get_a_bare_close(server):
    assert server.exchange(END) == END
    assert server.exchange(text(Kind.CONFIG_TEXT, "<configuration><stream/></configuration>") + END) == END
    server.connect().close()


def test_cuts_at_any_byte(server, scan, serves_correctly):
    stream = config() + as_stream(scan)
    for length in [*range(1, 4), *range(1020, 1040), *np.random.default_rng(0).integers(len(stream), size=40)]:
        assert "cut short" in error_of(server.exchange(stream[:length]))
    serves_correctly(server)


def test_a_vanished_peer_leaves_what_had_come(server, scan, result):
    before = server.kept()
    with server.connect() as connection:
        connection.sendall(config() + as_stream(scan)[:-2] + b"\xf0\x03 half a readout")
    (kept,) = wait_for(lambda: [path for path in server.kept() - before if path.name in server.log()])
    np.testing.assert_array_equal(reconstruct(kept).velocity, result.velocity)


def test_garbage_and_absurd_lengths_are_refused_at_once(server, scan, serves_correctly):
    def readout(**fields):
        head = scan.blocks[1].head[:1].copy()
        for name, value in fields.items():
            head[name] = value
        return struct.pack("<H", 1008) + head.tobytes()

    cases = {
        b"GET / HTTP/1.1\r\n\r\n": "unknown message id",
        struct.pack("<HI", 3, 2**32 - 1): "the limit is",
        struct.pack("<HQQQ", 6, 0, 0, 2**63): "the limit is",
        readout(number_of_samples=65535, active_channels=65535): "the limit is",
        readout(flags=1 << 52): "compressed",
    }
    for data, message in cases.items():
        with server.connect() as connection:
            connection.sendall(data)
            assert message in error_of(read_to_end(connection))
    serves_correctly(server)


def test_a_stalled_peer_holds_nobody_up(server, scan, serves_correctly):
    with server.connect() as stalled:
        stalled.sendall(config() + as_stream(scan)[:100_000])
        serves_correctly(server)
        error = error_of(read_to_end(stalled))
    assert "sent nothing for 3 s" in error
    assert server.kept_file(error).stat().st_size > 99_000


@pytest.mark.parametrize("matrix", [(4, 8, 1), (256, 256, 1)], ids=["fits the buffers", "fills the buffers"])
def test_a_peer_that_never_reads_loses_nothing(matrix, server, serves_correctly):
    scan = simulate(matrix=matrix, frames=16, coils=1, pattern=Pattern.FULL, rate=1)[0]
    before = server.kept()
    with server.connect() as deaf:
        deaf.sendall(config() + as_stream(scan))
        serves_correctly(server)
        (kept,) = wait_for(lambda: [path for path in server.kept() - before if path.name in server.log()])
    assert kept.read_bytes() == as_stream(scan)


def test_four_clients_at_once_get_their_own_results(server):
    scans = [simulate(matrix=(4, 20 + seed, 8), frames=5, rate=4, seed=seed)[0] for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda scan: server.exchange(config() + as_stream(scan)), scans))
    for reply, scan in zip(replies, scans, strict=True):
        assert_images_show(decode(reply), reconstruct(scan))


def test_flow_send_and_the_health_check(server, scan_file, result, tmp_path):
    send = [BIN / "flow-send", scan_file, "--port", str(server.port), "-o"]
    subprocess.run([*send, tmp_path / "images.mrd"], check=True)
    assert_images_show(decode((tmp_path / "images.mrd").read_bytes()), result)
    failed = subprocess.run([*send, tmp_path / "other.mrd", "--venc", "100,200"], capture_output=True, text=True)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["images.mrd"]
    assert subprocess.check_output([BIN / "flow-serve", "--check", "--port", str(server.port)]).startswith(b"ok")


def test_limits(scan, serves_correctly, tmp_path):
    size_gb = len(as_stream(scan)) / 1e9
    with serve(tmp_path, "--max-connections", 2, "--max-scan-gb", 1.5 * size_gb, "--keep-gb", 1.6 * size_gb) as server:
        with server.connect() as first, server.connect() as second:
            for connection in (first, second):  # An answer shows that the connection has its place.
                connection.sendall(bytes(Message.of_text(Kind.QUERY, "", 0, 7)))
                assert connection.recv(10) == struct.pack("<HQ", 7, 7)
            assert "limit of 2 connections" in error_of(server.exchange(config()))
        wait_for(lambda: server.exchange(END) == END)

        doubled = edited(scan, lambda head, data: (np.tile(head, 2), np.tile(data, (2, 1, 1))))
        too_large = error_of(server.exchange(config() + as_stream(doubled)))
        assert "--max-scan-gb" in too_large
        assert "folder is full" in error_of(server.exchange(config("other") + as_stream(scan)))
        assert server.kept_file(too_large).exists()
        assert sum(path.stat().st_size for path in server.kept()) <= 1.6e9 * size_gb
        wait_for(lambda: server.exchange(END) == END)
        serves_correctly(server)
        assert subprocess.run([BIN / "flow-serve", "--check", "--port", str(server.port)]).returncode == 1


def test_sigterm_lets_a_running_scan_finish(scan, result, tmp_path):
    stream = config() + as_stream(scan)
    with serve(tmp_path) as server, server.connect():
        with server.connect() as connection:
            connection.sendall(stream[:50_000])
            wait_for(server.kept)
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: "stopping" in server.log())
            connection.sendall(stream[50_000:])
            assert_images_show(decode(read_to_end(connection)), result)
        assert server.process.wait(30) == 0


def test_a_killed_server_leaves_a_readable_file(scan, result, tmp_path):
    with serve(tmp_path) as server, server.connect() as connection:
        connection.sendall(b"".join(map(bytes, messages_from_scan(scan))))
        (kept,) = wait_for(lambda: [path for path in server.kept() if path.stat().st_size == len(as_stream(scan))])
        server.process.kill()
    np.testing.assert_array_equal(reconstruct(kept).velocity, result.velocity)


def test_over_the_memory_budget_only_the_largest_scan_goes_on():
    gate = MemoryGate(100)
    gate.hold("large", 90)
    small = threading.Thread(target=gate.hold, args=("small", 20))
    small.start()
    small.join(0.2)
    gate.hold("large", 200)
    assert small.is_alive()
    gate.release("large")
    small.join(30)
    assert not small.is_alive()
