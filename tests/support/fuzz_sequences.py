"""For the fuzzer: one call at many sizes gives the bits that each size gives on its own."""

import random
from concurrent.futures import ThreadPoolExecutor

from _numba_gelu_sum.frontend import plan_cache


class Sequence:
    """make(resize) gives the case whose shape is resize(the shape that it drew)."""

    def __init__(self, seed, make, length):
        self.draw = draw = random.Random(seed)
        changing = [draw.random() < 0.6 for _ in range(8)]

        def resize(shape):
            return [self.near(size) if changing[d] else size for d, size in enumerate(shape)]

        self.cases = [make(resize) for _ in range(length)]

    def near(self, size):
        """Sizes of 0 and 1, and those that are no whole vectors, change a plan's structure."""
        drawn = round(size * self.draw.uniform(0.3, 1.3))
        return self.draw.choice([drawn] * 5 + [drawn // 8 * 8 or drawn] * 5 + [size, 1, 2, 0])

    def check(self):
        alone = []
        for case in self.cases:
            plan_cache.clear()
            case.train_some()
            alone.append(case.call())
        plan_cache.clear()

        def replay(order):
            for k in order:
                self.cases[k].assert_same_bits(*alone[k])

        orders = [self.draw.sample(range(len(alone)), len(alone)) for _ in range(3)]
        with ThreadPoolExecutor(self.draw.choice([1, 3])) as pool:
            [*pool.map(replay, orders)]

    def __str__(self):
        return "\n".join(map(str, self.cases))
