"""An interactive shell, driven through a real terminal."""

import os
import termios

import pytest

from tests.lab.terminal import Terminal


@pytest.fixture
def shell(caller):
    task = caller.task("sandbox: {env: {PS1: 'inside> '}}")
    with Terminal(caller, "run", task, "--", "bash", "--norc") as terminal:
        terminal.expect("inside> ")
        yield terminal


def test_a_shell_has_its_own_terminal_with_job_control(shell):
    shell.type(f"[ $(stat -Lc %d /dev/stdin) != {os.fstat(shell.device).st_dev} ] && tty\r")
    shell.expect("/dev/pts/0")

    shell.type("stty size\r")
    shell.expect("30 100")
    termios.tcsetwinsize(shell.keyboard, (40, 90))
    shell.type('while [ "$(stty size)" = "30 100" ]; do sleep 0.05; done; stty size\r')
    shell.expect("40 90")

    for key, status in (("\x03", 130), ("\x1a", 148)):
        shell.type("sh -c 'echo $((6 * 7)); exec sleep 60'\r")
        shell.expect("42")
        shell.type(key)
        shell.expect("inside> ")
        shell.type("echo status $?\r")
        shell.expect(f"status {status}")

    shell.type("curl -s http://evil.test/ > /dev/null\r")
    shell.expect("tightbox: high: refused GET evil.test:80/ (host-not-listed)\r\n")

    shell.type("exec sh -c 'exit 3'\r")
    shell.expect("exited with status 3")
    assert shell.process.wait(20) == 3
    assert termios.tcgetattr(shell.device) == shell.modes


def test_the_clipboard_is_out_of_reach_on_a_terminal_and_a_pipe_gets_every_byte(caller):
    sequence = "\x1b]52;c;aGk=\a"
    script = f"printf 'a{sequence}b\x1b[1mc'; printf 'd{sequence}e' >&2"
    with Terminal(caller, "run", caller.task(""), "--", "sh", "-c", script) as terminal:
        terminal.expect("ab\x1b[1mcde")
    assert sequence in caller.shell("", script).stdout
