"""python -m tests.fuzzing TARGET [libFuzzer's flags] [a folder for the corpus, or files to replay]

An input that breaks a property is saved in the working folder.
"""

import hashlib
import importlib
import importlib.util
import os
import random
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

from tests.fuzzing.mutating import mutate, mutate_blindly
from tests.fuzzing.targets import GUIDES

MAX_INPUT = 8192
_PACKAGE = Path(importlib.util.find_spec("tightbox").origin).parent


def main(name, *arguments):
    flags = [each for each in arguments if each.startswith("-")]
    paths = [os.path.abspath(each) for each in arguments if not each.startswith("-")]
    flags.insert(0, f"-artifact_prefix={Path.cwd()}/{name}-")
    # `python -m` puts the working folder on the path, and that is about to change.
    sys.path[:] = map(os.path.abspath, sys.path)
    with tempfile.TemporaryDirectory(prefix="tightbox-fuzzing-") as scratch:
        # libFuzzer ends its process with no clean-up, so that is left to a parent.
        if child := os.fork():
            return int(os.waitpid(child, 0)[1] != 0)
        os.chdir(scratch)
        try:
            (guided if importlib.util.find_spec("atheris") else blind)(name, flags, paths)
        except SystemExit as end:
            os._exit(bool(end.code))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


def guided(name, flags, paths):
    import atheris

    # Never left, since many modules are imported only when an input needs them.
    atheris.instrument_imports(include=["tightbox"], exclude=unguided(name)).__enter__()
    target = importlib.import_module(f"tests.fuzzing.targets.{name}")
    # A list, since a folder's order differs between runs.
    seeds = [Path(f"seed-{number}") for number, _ in enumerate(target.seeds())]
    for path, data in zip(seeds, target.seeds(), strict=True):
        path.write_bytes(data)
    defaults = [f"-seed_inputs={','.join(map(str, seeds))}", f"-max_len={MAX_INPUT}"]
    defaults += ["-timeout=60", "-reload=0"]

    def mutator(data, longest, seed):
        def by_bytes(part):
            return atheris.Mutate(part, longest)

        return mutate(random.Random(seed), data, target.WORDS, by_bytes)[:longest]

    check = partial(check_or_save, target, flags)
    atheris.Setup([name, *defaults, *flags, *paths], check, custom_mutator=mutator)
    atheris.Fuzz()


def check_or_save(target, flags, data):
    """libFuzzer would save it at exit, but this process ends with no clean-up."""
    try:
        target.check(data)
    except Exception:
        prefix = dict(flag.split("=", 1) for flag in flags)["-artifact_prefix"]
        path = Path(f"{prefix}crash-{hashlib.sha1(data).hexdigest()}")
        path.write_bytes(data)
        print(f"The input is saved as {path}", file=sys.stderr)
        raise


def unguided(name):
    """atheris includes only whole top-level packages, and excludes only single modules."""
    guides = tuple(f"tightbox.{each}." for each in GUIDES[name])
    modules = (
        ".".join(Path(folder, file).relative_to(_PACKAGE.parent).with_suffix("").parts)
        for folder, _, files in os.walk(_PACKAGE, followlinks=True)
        for file in files
        if file.endswith(".py")
    )
    return [each.removesuffix(".__init__") for each in modules if not f"{each}.".startswith(guides)]


def blind(name, flags, paths):
    """Where atheris has no wheel: the same properties and mutations, with no coverage to guide."""
    target = importlib.import_module(f"tests.fuzzing.targets.{name}")
    options = dict(flag.split("=", 1) for flag in flags)
    rng, seeds = random.Random(options.get("-seed")), target.seeds()
    runs = int(options.get("-runs", 10_000))
    for number in range(runs):
        data = seeds[number % len(seeds)]
        for _ in range(rng.randint(1, 4) if number >= len(seeds) else 0):
            data = mutate(rng, data, target.WORDS, partial(mutate_blindly, rng))[:MAX_INPUT]
        check_or_save(target, flags, data)
    print(f"Done {runs} runs without atheris", file=sys.stderr)


if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1] not in GUIDES:
        sys.exit(f"{__doc__}\nTargets: {', '.join(GUIDES)}")
    sys.exit(main(*sys.argv[1:]))
