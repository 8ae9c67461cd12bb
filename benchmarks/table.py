"""Rows of the table. Each figure is a ratio to a rival of the same run, with its target if it has one."""

HEADER = "| Job | Time | Peak memory | Beside |\n|---|---|---|---|"


def _target(text, is_met):
    return f" ({'target' if is_met else '**misses**'} {text})"


def faster(name, at_least):
    def describe(costs):
        ratio = costs[name].seconds / costs["ours"].seconds
        return f"{ratio:.1f}× as fast as {name}{_target(f'{at_least}×', ratio >= at_least)}"

    return describe


def no_slower(name, at_most=None):
    def describe(costs):
        ratio = costs["ours"].seconds / costs[name].seconds
        return f"{ratio:.2f}× the time of {name}{_target(f'{at_most}×', ratio <= at_most) if at_most else ''}"

    return describe


def row(title, costs, comparisons, most_megabytes=None):
    seconds, megabytes = costs["ours"]
    memory = f"{megabytes:,.0f} MB" if megabytes else ""
    memory += _target(f"{most_megabytes:,}", megabytes < most_megabytes) if most_megabytes else ""
    return f"| {title} | {seconds:.3g} s | {memory} | {'; '.join(describe(costs) for describe in comparisons)} |"
