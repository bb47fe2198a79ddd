from types import SimpleNamespace

import jax
import numpy as np

from omnijax.engine.execution.mailbox import Mailbox

read = jax.jit(lambda *inputs: [jax.device_put(one, jax.memory.Space.Device) + 0 for one in inputs])


def reading(*inputs):
    return (results := read(*inputs))[0], (results, inputs)


def test_a_program_reads_what_was_sent_last_from_the_same_memory():
    mailbox, addresses = Mailbox(), set()

    for start in (0, 7, 250):
        table, pixels = np.arange(-start, 6 - start, dtype=np.int32).reshape(2, 3), np.uint8([start, 1])
        _, (results, inputs) = mailbox.send(reading, [table], [pixels, pixels[::-1]])
        addresses.add(tuple(one.unsafe_buffer_pointer() for one in inputs))

        assert [result.tolist() for result in results] == [[*range(-start, 6 - start)], [start, 1, 1, start]]
    assert len(addresses) == 1


def test_an_input_is_not_written_over_before_its_program_has_ended():
    mailbox, running = Mailbox(), SimpleNamespace(is_ready=lambda: False)

    sent = [mailbox.send(lambda pinned: (running, pinned), [np.int32(pair)])[1] for pair in ([1, 2], [3, 4])]

    np.testing.assert_array_equal(read(*sent), [[1, 2], [3, 4]])


def test_an_input_is_not_written_over_while_its_program_is_being_launched():
    mailbox = Mailbox()
    mailbox.send(reading, [np.int32([0, 0])])[0].block_until_ready()

    def overtaken(pinned):
        mailbox.send(reading, [np.int32([3, 4])])
        return reading(pinned)

    assert mailbox.send(overtaken, [np.int32([1, 2])])[0].tolist() == [1, 2]
