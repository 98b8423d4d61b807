import time


def test_a_receive_costs_the_same_behind_another_source_s_messages(launch):
    """CPU time is compared with itself, so neither the machine nor its load matters."""
    count = 7000

    def rank(group):
        costs = []
        for sender in (1, 2):
            for _ in range(count if group.rank == sender else 0):
                group.send(b"x", 0)
            group.barrier(algorithm="mesh")
        for source in (2, 1) if group.rank == 0 else ():
            inbox, started = bytearray(1), time.thread_time()
            for _ in range(count):
                group.recv(inbox, source)
            costs.append(time.thread_time() - started)
        group.barrier()
        return costs

    behind, alone = launch(rank, 3)[0]
    assert behind < 10 * alone
