"""Whether other users can read a directory, by each system's own mechanism."""

import re
import stat
import sys

from tests.support.windows_api import read_access_list

# Everyone, Authenticated Users, Users and Interactive, as trustees of an access control entry.
_OTHER_USERS = re.compile(r";(WD|AU|BU|IU)\)")


def is_private_directory(directory):
    if sys.platform == "win32":
        return not _OTHER_USERS.search(read_access_list(directory))
    return stat.S_IMODE(directory.stat().st_mode) == 0o700


def is_private_file(path):
    """Return whether only its owner can read `path`. On Windows a file inherits the access list of its directory."""
    if sys.platform == "win32":
        return is_private_directory(path.parent)
    return stat.S_IMODE(path.stat().st_mode) == 0o600
