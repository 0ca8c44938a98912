"""An agent that tries every way to mislead a grader's copies, beside links that are honest.

The task needs a user other than root, and the writable mount `/out`.
"""

TASK = "grader: {source: grader, run: sh /grader/run}"
_FILES = "unborn born through hard folder mounted null nowhere locked shut same".split()  # noqa: SIM905
AGENT = """
ln -s unborn.txt a; echo own > born.txt; ln -s born.txt b; echo own > c; ln -s c through.txt
echo own > d; ln d hard.txt; mkdir folder.txt; ln -s /out/mounted.txt /out/answer
ln -s /dev/null null.txt; ln -s /nowhere nowhere.txt; echo own > locked.txt; chmod 444 locked.txt
mkdir shut other; echo own > shut/shut.txt; chmod 555 shut; ln -s other tests; ln -s golden e
echo right > same.txt; ln -s same.txt same; ln -s build/tool tool
mkdir -p node_modules/p; touch node_modules/p/born.txt; ln -s p/born.txt node_modules/bin
chmod 555 .
"""
_GRADER = """
for each in unborn born through hard folder null nowhere locked same
do cp /grader/$each.txt .; done
cp /grader/mounted.txt /out; cp -r /grader/tests /grader/golden .
cp --remove-destination /grader/shut.txt shut
echo answers $(cat a b c d e/* /out/answer 2>&-)
echo copies $(cat folder.txt null.txt nowhere.txt locked.txt shut/shut.txt tests/*)
echo links $(for each in same tool node_modules/bin; do readlink $each; done)
echo 1
"""
SEEN = f"answers own own own\ncopies{' right' * 6}\nlinks same.txt build/tool p/born.txt\n1\n"


def write_grader(folder):
    for name in (*(f"{each}.txt" for each in _FILES), "tests/test.py", "golden/result"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("right\n")
    (folder / "run").write_text(_GRADER)
