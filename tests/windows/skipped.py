"""The tests that are skipped on Windows, by what they need that it or Wine lacks.

A name stands for all of a test's cases, unless it has a case in brackets.
"""

SKIPPED = {
    "Windows has no fork": """
        mcp/test_stdio.py::test_a_fork_gets_its_own_server_and_none_outlives_its_exit
        transport/test_process.py::test_a_fork_that_waits_for_an_import_does_not_keep_it_from_logging
        web/test_faults.py::test_a_forked_child_serves_its_own_runs_and_leaves_its_parents
    """,
    "Windows has no signal that pauses a process": """
        web/test_faults.py::test_a_process_that_falls_silent_is_dead_for_good
    """,
    "On Windows the socket's timeout ends a silence, and not the watcher: see test_waits.py": """
        transport/test_receiver.py::test_a_keep_alive_starts_the_wait_anew
        transport/test_receiver.py::test_a_process_that_was_paused_gets_to_read_what_has_come
        transport/test_receiver.py::test_silence_ends_a_read_that_blocks
    """,
    "Wine makes no symbolic links": """
        storage/test_sql.py::test_a_file_that_is_made_through_a_link_is_private
    """,
    "Wine reports a connection that was reset as one that was closed": """
        test_contracts.py::test_reset_after_a_keep_alive_interrupts[socket]
        testing/test_scripted.py::test_faults[anthropic-step1-reset]
        testing/test_scripted.py::test_faults[gemini-step1-reset]
        testing/test_scripted.py::test_faults[openai-responses-step1-reset]
        testing/test_scripted.py::test_faults[openai-step1-reset]
        transport/test_cancel.py::test_cancel_while_uploading_reaches_a_server_that_reads_nothing
    """,
    "Under Wine, gevent's select can miss a socket that the system's reports as readable": """
        routing/test_combinations.py::test_under_gevent[a pool in a broker with reconnect]
    """,
    "Wine appends in two steps, even where Windows promises one": """
        windows/test_files.py::test_writers_to_one_trace_at_the_same_moment_overwrite_nothing
    """,
}
_REASONS = {
    f"tests/{name.strip()}": why
    for why, names in SKIPPED.items()
    for name in names.strip().splitlines()
}


def reason_to_skip(node):
    return _REASONS.get(node) or _REASONS.get(node.partition("[")[0])
