"""Write the table in docs/models.md again: python -m tests.docs.models_table"""

from collections import defaultdict

import lora_bridge
from tests.support import ROOT

PAGE = ROOT / "docs" / "models.md"


def page():
    """The page's text, with one row for all the types that are alike."""
    table, alike = lora_bridge.models(), defaultdict(list)
    for name, row in table.items():
        alike[tuple(row.values())].append(f"`{name}`")
    header = (*next(iter(table.values())), "`model_type`")
    order = sorted(alike, key=lambda cells: (cells[0], -cells.count("proved"), cells))
    rows = [header, ["---"] * len(header), *((*cells, ", ".join(alike[cells])) for cells in order)]
    return PAGE.read_text().partition("| kind |")[0] + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(page())
