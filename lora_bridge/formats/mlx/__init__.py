"""mlx-lm's adapter folders."""

from ...conversion.format import Format, Reader
from .model_types import support
from .names import WEIGHTS_FILE
from .read import find_weights, read
from .write import plan

FORMAT = Format(
    plan=plan,
    reader=Reader(find_weights, read, f"mlx-lm's {WEIGHTS_FILE}", hub_files=(WEIGHTS_FILE,)),
    support=support,
)
