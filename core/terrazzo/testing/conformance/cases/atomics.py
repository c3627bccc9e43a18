"""Atomic operations."""

import numpy as np

from terrazzo.testing.conformance.catalog import parametrize
from terrazzo.testing.conformance.snippets import define


@parametrize(
    ("name", "reference", "type"),
    [
        ("add", np.add, np.float16),
        ("add", np.add, np.int64),
        ("max", np.maximum, np.float32),
        ("max", np.maximum, np.uint32),
        ("min", np.minimum, np.float64),
        ("and", np.bitwise_and, np.int32),
        ("or", np.bitwise_or, np.int32),
        ("xor", np.bitwise_xor, np.uint64),
        ("xchg", lambda old, new: new, np.float32),
    ],
)
def test_atomic_updates(check, name, reference, type):
    x, y = np.array([5, -3, -6, 12]).astype(type), np.array([-2, -7, 3, 1]).astype(type)
    code = f"""
        i = tl.arange(0, 4)
        old = tl.atomic_{name}(X + i, y, mask=i < 3, sem="relaxed", scope="cta")
        tl.debug_barrier()
        old[:3], tl.load(X + i)
    """
    check(code, (x[:3].copy(), np.append(reference(x, y)[:3], x[3])), x=x, y=y)


def test_atomic_cas(check):
    code = """
        old = tl.atomic_cas(X + tl.arange(0, 2), 1, 9)
        tl.debug_barrier()
        old, tl.load(X + tl.arange(0, 2))
    """
    check(code, (np.int32([1, 2]), np.int32([9, 2])), x=np.int32([1, 2]))


@parametrize("type", [bool, np.float16, np.int64])
def test_atomic_load_and_store(check, type):
    code = """
        tl.atomic_store(X + 1, 1)
        tl.debug_barrier()
        tl.atomic_load(X + tl.arange(0, 3))
    """
    check(code, np.array([1, 1, 0], type), x=np.array([1, 0, 0], type))


def test_atomic_poll(check):
    code = "tl.atomic_poll(X, 4), tl.atomic_poll(X + tl.arange(0, 2), 4, timeout_ns=100)"
    check(code, (np.True_, np.array([True, False])), x=np.int32([4, 5]))


@parametrize("type", [np.int32, np.float32])
def test_lanes_and_programs_that_collide_all_count(launch, type):
    code = """
        i = tl.arange(0, 16)
        tl.store(Tickets + 16 * tl.program_id(0) + i, tl.atomic_add(Counts + i % 2, 1))
    """
    counts, tickets = np.zeros(2, type), np.zeros((40, 2), type)
    launch(define(["Counts", "Tickets"], code), (5,), counts, tickets)
    np.testing.assert_array_equal(counts, [40, 40])
    np.testing.assert_array_equal(np.sort(tickets, 0).T, [range(40)] * 2)


def test_a_lock_protects_plain_accesses(launch):
    code = """
        while tl.atomic_cas(Lock, 0, 1) == 1:
            pass
        i = tl.arange(0, 8)
        tl.store(Total + i, tl.load(Total + i, volatile=True) + i + tl.program_id(0))
        tl.debug_barrier()
        tl.atomic_xchg(Lock, 0)
    """
    total = np.zeros(8, np.int32)
    launch(define(["Lock", "Total"], code), (6,), np.zeros(1, np.int32), total)
    np.testing.assert_array_equal(total, 6 * np.arange(8) + 15)
