from reasonix.batch.spool import Spool


def test_iterations_and_appends_do_not_disturb_each_other():
    spool = Spool()
    spool.append({0: "a"})
    spool.append(None)
    first, second = iter(spool), iter(spool)
    assert next(first) == next(second) == {0: "a"}
    spool.append("last")
    assert (list(first), list(spool), len(spool)) == ([None], [{0: "a"}, None, "last"], 3)
