"""The recorder's ring, rules and saves, on batches that are written out here."""

import json
import signal
import threading

import pytest
import torch
from engine_runs import LAYER

from pagefuzz._cli.main import main
from pagefuzz._engines import recording
from pagefuzz._engines.protocol import Batch
from pagefuzz._engines.recording import Copies, Kind, Recording, Source
from pagefuzz._store.fixture import load_fixture

PAGE = 4
SOURCE = Source([Kind(LAYER, "float16", 0, PAGE, None)], torch.device("cpu"))


def batch_of(*rows, slots=None, padding=()):
    """A row is its q_len, kv_len and pages. Entries past those are stale."""
    if slots is None:
        slots = [t[p // PAGE] * PAGE + p % PAGE for q, kv, t in rows for p in range(kv - q, kv)]
    return Batch(
        names=[f"secret{n}" for n in range(len(rows))],
        q_lens=[q_len for q_len, _, _ in rows],
        drafts=[0] * len(rows),
        kv_lens=torch.tensor([kv_len for _, kv_len, _ in rows]),
        tables=[torch.tensor([[*pages, 9, 9, 9][:3] for _, _, pages in rows])],
        slots=[torch.tensor([*slots, *padding])],
    )


def sound(length=6):
    return batch_of((1, length, [1, 2, 3]), (2, 5, [7, 4]), padding=[-1, 0, 9 * PAGE])


# The second row reads a page that the first writes, so the incident splits the step.
CHAINED = (8, 8, [1, 2]), (1, 5, [1, 5])
BROKEN = {
    "wrong slot": (batch_of((1, 6, [1, 2]), slots=[13]), "is written to 13", "builds the batch"),
    "no slot": (batch_of((1, 6, [1, 2]), slots=[-1]), "(no slot)", "builds the batch"),
    "wrong slot in a split step": (
        batch_of(*CHAINED, slots=[*range(4, 12), 21]),
        "is written to 21",
        "builds the batch",
    ),
    "one slot": (batch_of((1, 6, [1, 2]), (2, 6, [3, 2])), "both write it", "the allocator"),
    "one page": (batch_of((1, 6, [1, 2]), (1, 7, [3, 2])), "both write it", "the allocator"),
    "one slot across a split": (batch_of(*CHAINED, (1, 5, [6, 5])), "both write", "the allocator"),
    "one page twice": (batch_of((8, 8, [2, 2])), "page 2 is entry", "the allocator"),
    "padding": (batch_of((1, 6, [1, 2]), padding=[-1, 5]), "a padding token", "builds the batch"),
    "too long": (batch_of((1, 13, [1, 2, 3]), slots=[4]), "13 tokens take 4", "builds the batch"),
    "too short": (batch_of((2, 1, [1]), slots=[4, 5]), "do not fit", "builds the batch"),
}


class Server:
    def __init__(self, source=SOURCE):
        self.source = source
        self.recording = Recording("engine", self.attach)

    def attach(self, on_batch):
        self.on_batch = on_batch
        return self.source

    def run(self, *batches):
        for batch in batches:
            self.on_batch(lambda batch=batch: batch)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PAGEFUZZ_RECORD", str(tmp_path))
    monkeypatch.setenv("PAGEFUZZ_RECORD_STEPS", "3")
    earlier = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    yield tmp_path
    signal.signal(signal.SIGUSR2, earlier)


def saved(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def lengths(incident):
    return [step["kv_lens"][0] for step in incident["steps"]]


def errors(caplog):
    return [each.getMessage() for each in caplog.records if each.levelname == "ERROR"]


def fail(*_):
    raise ZeroDivisionError("planted")


def test_a_signal_saves_the_last_steps_without_request_ids(folder):
    Server().run(*map(sound, range(5, 11)), None)
    assert not saved(folder)
    signal.raise_signal(signal.SIGUSR2)
    signal.raise_signal(signal.SIGUSR2)
    (path,) = folder.iterdir()
    assert [step.rows[0].kv_len for step in load_fixture(path).scenario.steps] == [8, 9, 10]
    assert "secret" not in path.read_text()


@pytest.mark.parametrize("source", [SOURCE, None, SOURCE._replace(kinds=[])])
def test_every_rank_takes_the_signal_and_passes_it_on(source):
    calls = []
    signal.signal(signal.SIGUSR2, lambda *_: calls.append("the server's"))
    earlier = signal.getsignal(signal.SIGUSR2)
    Server(source).run(sound())
    signal.raise_signal(signal.SIGUSR2)
    assert signal.getsignal(signal.SIGUSR2) is not earlier
    assert calls == ["the server's"]


def test_a_file_saves_from_any_thread(folder, monkeypatch):
    monkeypatch.setattr(recording, "_SECONDS_BETWEEN_LOOKS", 0)

    def serve():
        server = Server()
        server.run(sound(5))
        (folder / "save").touch()
        server.run(sound(6), sound(7))

    thread = threading.Thread(target=serve)
    thread.start()
    thread.join()
    assert list(map(lengths, saved(folder))) == [[5]]
    assert not (folder / "save").exists()


def test_the_first_exception_and_shutdown_save(folder):
    server = Server()
    for length in (5, 6):
        server.run(sound(length))
        with pytest.raises(ZeroDivisionError), server.recording.saving_on_error():
            fail()
    server.recording.finish()
    notes = [(each["note"], lengths(each)) for each in saved(folder)]
    assert notes == [("Saved on an exception.", [5]), ("Saved at shutdown.", [5, 6])]


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_rule_is_saved_once_and_replays_as_the_fault(name, folder, capsys):
    batch, cause, culprit = BROKEN[name]
    Server().run(sound(), *[batch] * 20)
    assert len(saved(folder)) == 1
    assert main(["replay", str(folder), "--backend", "tiled"]) == 1
    verdict = capsys.readouterr().out
    assert cause in verdict
    assert f"{culprit} is at fault" in verdict


def test_a_server_that_breaks_every_rule_writes_a_file_for_each(folder):
    Server().run(*[batch for batch, _, _ in BROKEN.values()] * 20)
    assert len(saved(folder)) == 4


def test_a_prefix_shared_in_its_own_step_breaks_no_rule(folder):
    Server().run(batch_of(*CHAINED), sound())
    assert not saved(folder)


def test_it_reads_only_what_has_arrived_and_never_waits(folder, monkeypatch):
    arrived = 1
    monkeypatch.setattr(Copies, "arrived", lambda _: min(arrived, server.recording._added))
    monkeypatch.setattr(recording.time, "sleep", fail)
    server, in_flight = Server(), sound(6)
    right = in_flight.slots[0].clone()
    in_flight.slots[0].fill_(77)
    server.run(sound(5), in_flight, BROKEN["wrong slot"][0], *map(sound, range(7, 12)))
    signal.raise_signal(signal.SIGUSR2)
    assert list(map(lengths, saved(folder))) == [[5]]
    in_flight.slots[0].copy_(right)
    arrived = 8
    server.run(sound())
    assert lengths(saved(folder)[1]) == [5, 6, 6, 6]


def test_the_count_of_copies_goes_on_when_its_numbers_run_out(folder, monkeypatch):
    monkeypatch.setattr(recording, "_MOST_IN_FLIGHT", 4)
    Server().run(*[sound()] * 9, sound(7), BROKEN["wrong slot"][0], sound())
    assert list(map(lengths, saved(folder))) == [[6, 7, 6, 6]]


def test_a_dead_device_delays_the_last_save_only_so_long(folder, monkeypatch):
    monkeypatch.setattr(Copies, "arrived", lambda _: 0)
    monkeypatch.setattr(recording, "_SECONDS_FOR_LAST_COPIES", 0.02)
    server = Server()
    server.run(sound(5), sound(6))
    monkeypatch.setattr(Copies, "arrived", lambda _: 1)
    server.recording.finish()
    assert list(map(lengths, saved(folder))) == [[5]]


def test_a_device_error_that_surfaces_in_the_recorder_is_saved(folder):
    def read():
        raise torch.AcceleratorError("CUDA error")

    server = Server()
    server.run(sound())
    server.on_batch(read)
    assert [each["note"] for each in saved(folder)] == ["Saved on a device error."]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Server, "attach"),
        (recording, "Copies"),
        (Copies, "mark"),
        (recording, "breach_of"),
        (recording, "incident_of"),
        (recording, "write_atomically"),
    ],
)
@pytest.mark.parametrize("first", ["rule", "signal", "shutdown"])
def test_a_fault_of_its_own_is_logged_once_and_turns_it_off(owner, name, first, folder, caplog):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Server, "on_batch", lambda *_: None, raising=False)
        patch.setattr(owner, name, fail)
        server = Server()
        saves = {
            "rule": lambda: server.run(BROKEN["padding"][0], sound()),
            "signal": lambda: signal.raise_signal(signal.SIGUSR2),
            "shutdown": server.recording.finish,
        }
        server.run(sound())
        saves[first]()
        patch.setattr(owner, name, None)
        for save in saves.values():
            save()
    assert errors(caplog) == ["pagefuzz: recording is off: planted"]
    assert not saved(folder)


def test_a_batch_that_cannot_be_read_turns_it_off(folder, caplog):
    server = Server()
    server.on_batch(fail)
    server.on_batch(fail)
    server.run(sound())
    server.recording.finish()
    assert errors(caplog) == ["pagefuzz: recording is off: planted"]
    assert not saved(folder)


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("PAGEFUZZ_RECORD_STEPS", "0", "give 1 to 4096, not '0'"),
        ("PAGEFUZZ_RECORD_STEPS", "many", "give 1 to 4096, not 'many'"),
        ("PAGEFUZZ_RECORD", f"{__file__}/recordings", "Not a directory"),
    ],
)
def test_a_bad_setting_is_logged(setting, value, cause, monkeypatch, caplog):
    monkeypatch.setenv(setting, value)
    Server().run(sound())
    (error,) = errors(caplog)
    assert error.endswith(cause)
