from pserver.logic.completion import Completion


def test_a_job_is_done_when_all_have_joined_and_the_last_has_finished():
    completion = Completion()
    assert not completion.is_done(0)
    for _ in range(2):  # one client that joins twice is not two trainers
        completion.arrive("a", 2)
        completion.leave(finished=True, remaining=0)
        assert not completion.is_done(0)
    completion.arrive("b", 2)
    completion.arrive("c", 2)
    completion.leave(finished=True, remaining=1)  # and the other is preempted
    assert not completion.is_done(0)
    completion.arrive("d", 2)
    completion.leave(finished=True, remaining=0)
    assert completion.is_done(0)
    completion.arrive("e", 2)
    assert not completion.is_done(0)

    restored = Completion()
    restored.note_restart(100)
    restored.arrive("a", 4)
    restored.leave(finished=True, remaining=0)
    assert not restored.is_done(100.1) and restored.is_done(110)
