from unittest.mock import MagicMock

from websockets.frames import Frame, Opcode

from tightbox.proxy.websocket import FrameScanner


def test_a_feed_that_runs_out_of_time_leaves_the_other_frames_for_the_next():
    scanned, permit = [], MagicMock()
    permit.messages().scan = lambda payload, ends_message: scanned.append(payload) or payload
    frames = [Frame(Opcode.BINARY, b"a"), Frame(Opcode.PING, b"b"), Frame(Opcode.BINARY, b"c")]
    scanner = FrameScanner(permit)
    assert scanner.feed(b"".join(each.serialize(mask=True) for each in frames), 0)
    assert (scanned, scanner.is_behind) == ([b"a"], True)
    assert scanner.feed(b"", 0)
    assert (scanned, scanner.is_behind) == ([b"a", b"b"], True)
    assert scanner.feed(b"")
    assert (scanned, scanner.is_behind) == ([b"a", b"b", b"c"], False)
