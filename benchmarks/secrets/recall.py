"""Count the random values that the search misses, in each form and alphabet.

python -m benchmarks.secrets.recall --values 2000 --length 20
"""

from __future__ import annotations

import argparse
import random
from collections import Counter

from tests.audits.static.secret_forms import ALPHABETS, FORMS, is_found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=int, default=2000, help="for each form and alphabet")
    parser.add_argument("--length", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    for alphabet, characters in ALPHABETS.items():
        missed: Counter[str] = Counter()
        for _ in range(options.values):
            value = "".join(chance.choices(characters, k=options.length))
            missed.update(form for form in FORMS if not is_found(form, value))
        tried = options.values * len(FORMS)
        print(f"{alphabet}: {missed.total()} of {tried} missed. Most in {missed.most_common(5)}")


if __name__ == "__main__":
    main()
