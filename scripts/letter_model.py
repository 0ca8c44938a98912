"""Write the table with which the search for secrets tells words from random letters.

python -m scripts.letter_model FOLDER_OF_PYTHONS_STANDARD_LIBRARY

Each line has two letters, then the letters that follow them in words, the most usual first. `^`
stands before a word and `$` after it.
"""

import math
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

TABLE = Path(__file__).parents[1] / "audits/static/detectors/letters.txt"


def main() -> None:
    files_with: Counter[str] = Counter()
    for path in sorted(Path(sys.argv[1]).rglob("*.py")):
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path.read_text(errors="replace"))
        files_with.update(sorted({word.lower() for word in words if len(word) > 1}))
    followers: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for word, count in files_with.items():
        marked = f"^^{word}$"
        for start in range(len(word) + 1) if count > 1 else ():
            followers[marked[start : start + 2]][marked[start + 2]] += math.sqrt(count)
    lines = []
    for pair, weights in sorted(followers.items()):
        usual = [letter for letter, weight in weights.items() if weight > 3]
        if usual:
            lines.append(f"{pair}{''.join(sorted(usual, key=weights.__getitem__, reverse=True))}\n")
    TABLE.write_text("".join(lines))


if __name__ == "__main__":
    main()
