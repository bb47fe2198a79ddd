from types import SimpleNamespace

import jax
import numpy as np

from omnijax.engine.execution.flat import Integers
from omnijax.engine.execution.mailbox import Mailbox

read = jax.jit(lambda integers: jax.device_put(integers, jax.memory.Space.Device).tables() + 0)


def test_a_program_reads_what_was_posted_last_from_the_same_memory():
    mailbox, letters = Mailbox(), set()

    for start in (0, 7, -3):
        posted, letter = mailbox.post(Integers.of(table := np.arange(start, start + 6).reshape(2, 3)))
        letter.reader = read(posted)
        letters.add(letter)

        np.testing.assert_array_equal(letter.reader, table)
    assert len(letters) == 1


def test_a_letter_is_not_written_over_before_its_pass_has_ended():
    mailbox = Mailbox()
    first, letter = mailbox.post(Integers.of(np.array([1, 2])))
    letter.reader = SimpleNamespace(is_ready=lambda: False)

    second, _ = mailbox.post(Integers.of(np.array([3, 4])))

    np.testing.assert_array_equal([read(first), read(second)], [[1, 2], [3, 4]])
