"""What a run masks, hides and guards."""

from outgate.base import cell_protocol
from outgate.cli.run import hidden
from outgate.runtime.workspace.masks import directory, rewriting
from outgate.secrets.leaks import cell_values
from tests.limits.rows import elsewhere

TOO_MANY = "runtime/workspace/masks/test_directory.py::test_too_many_files_to_mask_or_hide_are_refused"
BOUNDED = "secrets/leaks/test_cell_values.py::test_the_values_of_a_cell_and_of_a_gateway_are_bounded"

elsewhere("masked files in a shared directory", directory.MOST_FILES, test=TOO_MANY)
elsewhere(
    "a credential file that is parsed",
    rewriting.LARGEST_FILE,
    test="runtime/workspace/masks/test_rewriting.py::"
    "test_a_file_that_cannot_be_read_is_masked_whole_and_never_edited",
)
elsewhere("a run's masked values that are guarded", cell_protocol.MOST_GUARDED, test=BOUNDED)
elsewhere("values that a gateway guards for its runs", cell_values.MOST_VALUES, test=BOUNDED)
elsewhere("matches of a `--hide` pattern", hidden.MOST_MATCHES, test=TOO_MANY)
