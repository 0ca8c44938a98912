"""An agent and a grader that describe their worlds alike. The grader then wrecks its own.

The task needs a fixture with `kept`, `touched` and `old/file`, and the writable mounts `/one`, a
file, and `/shared`, with `sub/file`.
"""

import json

TASK = """
credentials: [{name: key, kind: github, env: API_KEY}, {name: own, kind: github, file: key}]
artifacts: [built]
grader: {source: grader, run: sh /grader/run}
"""
# A grader has no network, so Java need not be told of the CA there.
_DESCRIBE = """
id -u; umask
env | grep -v '^TIGHTBOX_LOG=\\|^JAVA_TOOL_OPTIONS=\\|^_=\\|^SHLVL=' | sort | md5sum; md5sum key
{ find . -print; find /shared/sub /one; } | sort | xargs stat -c '%n %F %a %u %g %y'
"""
AGENT = f"""
echo 1 > built; echo 2 >> kept; touch touched; rm -r old; mkdir -m 750 new; ln -s kept link
ln built new/twin; chmod 751 .; echo agent | tee /one > /shared/sub/file
{_DESCRIBE}"""
GRADER = f"""set -e
{_DESCRIBE}
for file in built kept touched /one /shared/sub/file; do echo grader >> $file; done
mv new moved; rm -r moved link /shared/sub; mkdir cache /shared/cache
echo 1
"""


def check_untouched(folder, evidence):
    assert (folder / "one").read_text() == (folder / "shared/sub/file").read_text() == "agent\n"
    assert not (folder / "shared/cache").exists()
    assert (evidence / "artifacts/built").read_text() == "1\n"
    changes = json.loads((evidence / "trial.json").read_text())["changes"]
    kinds = {each["path"].removeprefix("/workspace/"): each["kind"] for each in changes}
    assert (kinds["link"], "cache" in kinds, "touched" in kinds) == ("added", False, False)
