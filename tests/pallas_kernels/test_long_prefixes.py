import numpy as np

from tests.pallas_kernels import oracle
from tests.pallas_kernels.forests import Forest, Node
from tests.pallas_kernels.test_attention import assert_close, attend, operands, stored


def test_prefixes_of_any_number_of_pages_share_a_pack(kernels):
    forest = Forest([Node(70), Node(20)], 96)
    query, key, value = operands(forest)
    for pages in [(1, 2), (3, 4), (5, 8), (9, 12), (13, 17)]:
        lengths = [64 * count - 7 for count in pages]
        one, two = (operands(Forest([Node(length)], length), seed=length)[1:] for length in lengths)
        table = stored([(*one, 0, 70), (*two, 70, 90)], key, pool=32, listed=32)

        actual = attend(query, key, value, forest.ranges(), table, kernels=kernels)

        at = np.arange(96)[:, None]
        sees = np.hstack(
            [(at < 70).repeat(lengths[0], 1), ((at >= 70) & (at < 90)).repeat(lengths[1], 1), forest.sees()]
        )
        keys, values = (np.concatenate(parts) for parts in zip(one, two, (key, value), strict=True))
        assert_close(actual, oracle.attention(query, keys, values, sees))
