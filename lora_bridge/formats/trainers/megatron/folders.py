"""Looking into a folder that may not be one."""

from __future__ import annotations

import os
import re
from pathlib import Path


def matching(folder: Path, pattern: re.Pattern[str]) -> dict[Path, re.Match[str]]:
    """The entries whose whole names match, in order. There are none in a file or in an unreadable folder."""
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return {}
    return {folder / name: match for name in names if (match := pattern.fullmatch(name))}
