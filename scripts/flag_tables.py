"""The part of docs/converting.md that gives each flag's status.

`python -m scripts.flag_tables` prints it.
"""

from collections import defaultdict

from bytelatent.convert.megatron.flags import TABLE
from bytelatent.convert.tables import Status


def flag_tables() -> str:
    lines = []
    for status in Status:
        rows = defaultdict(list)
        for name, rule in TABLE.rules.items():
            if rule.status is status:
                but = f" (unless {' or '.join(rule.harmless)})" if rule.harmless else ""
                rows[rule.text].append(f"`--{name}`{but}")
        is_mapped = status is Status.MAPPED
        lines += [f"### {status.capitalize()}", "", f"| {'To' if is_mapped else 'Why'} | Flags |"]
        lines.append("| --- | --- |")
        for text in sorted(rows) if is_mapped else rows:
            lines.append(f"| {f'`{text}`' if is_mapped else text} | {', '.join(rows[text])} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(flag_tables(), end="")
