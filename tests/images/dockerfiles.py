"""Dockerfiles that tightbox and buildah must build alike, and the folder that they copy from."""

import io
import os
import tarfile
from typing import NamedTuple

from tests.lab.images import file, folder, hard_link, layer, symlink


class Case(NamedTuple):
    text: str
    """BUSYBOX and DEBIAN stand for the bases."""
    ignored: str = ""
    args: dict = {}  # noqa: RUF012
    target: str | None = None
    for_buildah: str = ""
    """The same without what Debian's buildah lacks."""


def write_context(top):
    texts = ("a.txt", "b.txt", "c.log", "with space.txt", "ünï.txt", ".hidden", "run.sh")
    deeper = ("src/main.py", "src/x.log", "src/pkg/mod.py", "src/pkg/deep/y.log", "docs/r.md")
    for name in (*texts, *deeper, "docs/keep.md", "root/etc/app.conf", "root/opt/tool"):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(f"{name}\n")
    (top / "src/empty").mkdir()
    for name, mode in (("run.sh", 0o755), ("b.txt", 0o600), ("src/pkg", 0o750)):
        (top / name).chmod(mode)
    links = {"link.txt": "a.txt", "src/up": "../a.txt", "src/out": "/etc/passwd", "to-src": "src"}
    for name, destination in links.items():
        (top / name).symlink_to(destination)
    os.link(top / "src/main.py", top / "src/same.py")
    members = {"d": folder(mode=0o750, uid=7), "d/f": file("f", uid=7, gid=8, mode=0o4755)}
    archive = layer(
        members | {"d/g": hard_link("d/f", uid=7, gid=8, mode=0o4755), "d/l": symlink("f")}
    )
    (top / "plain.tar").write_bytes(archive)
    for kind in ("gz", "bz2", "xz"):
        with (
            tarfile.open(fileobj=io.BytesIO(archive)) as source,
            tarfile.open(top / f"packed.{kind}", f"w:{kind}") as packed,
        ):
            for member in source:
                packed.addfile(member, source.extractfile(member) if member.isfile() else None)
    (top / "fake.tar.gz").write_text("no archive")


CASES = {
    "settings": Case("""
        FROM BUSYBOX
        MAINTAINER A Person <a@example.com>
        LABEL a=1 "b c"="two words" d='$HOME'
        EXPOSE 80 53/udp
        VOLUME /data /more
        VOLUME ["/listed"]
        STOPSIGNAL SIGQUIT
        HEALTHCHECK --interval=1m30s --timeout=500ms --retries=3 CMD test -e /data
        ENTRYPOINT ["/bin/echo", "a b"]
        CMD echo $HOME
        """),
    "variables": Case(r"""
        FROM BUSYBOX
        ENV A=1 B="two words" C=three\ words EMPTY=
        ENV OLD the old form
        ENV A=2 D=$A E=${UNSET:-default} F=${A:+set} G=${EMPTY:-none} H=\$A PATH=/opt/bin:$PATH
        RUN echo "$A|$B|$C|$D|$E|$F|$G|$H|$OLD|$PATH|$HOME" > /values
        """),
    "arguments": Case(
        """
        ARG BASE=BUSYBOX
        ARG OUTER=outer HIDDEN=hidden
        FROM $BASE
        ARG OUTER
        ARG GIVEN=default
        ARG PLAIN=plain
        ARG TARGETOS
        ENV KEPT=$GIVEN
        RUN echo "$OUTER|$HIDDEN|$GIVEN|$PLAIN|$TARGETOS|$UNDECLARED" > /values
        """,
        args={"GIVEN": "given", "UNDECLARED": "x"},
    ),
    "copy-files": Case("""
        FROM BUSYBOX
        COPY a.txt /renamed
        COPY a.txt b.txt run.sh /new/deep/
        COPY a.txt /tmp
        COPY ["with space.txt", "ünï.txt", "/odd names/"]
        COPY link.txt /followed
        """),
    "copy-folders": Case("""
        FROM BUSYBOX
        COPY src /app
        COPY src/pkg/ docs /merged/
        COPY root/ /
        COPY to-src /through
        """),
    "copy-globs": Case("""
        FROM BUSYBOX
        COPY *.txt /texts/
        COPY src/*.p? [ab].txt /some/
        COPY d*s /contents/
        """),
    "copy-owners": Case("""
        FROM BUSYBOX
        COPY --chown=agent:agent src /owned/src
        COPY --chown=12:34 --chmod=640 a.txt /numbers
        COPY --chown=55 b.txt /one
        COPY --chmod=0755 docs /tmp/docs/
        """),
    "copy-through-links": Case("""
        FROM BUSYBOX
        RUN mkdir -p /real/bin && ln -s real /relative && ln -s /real/bin /absolute
        COPY a.txt /relative/
        COPY docs /absolute/docs
        """),
    "ignored": Case(
        "FROM BUSYBOX\nCOPY . /all\n",
        ignored="# A comment\n*.log\n**/deep\ndocs\n!docs/keep.md\n/packed.*\nsrc/*.py\n",
    ),
    "ignored-but-for": Case("FROM BUSYBOX\nCOPY . /all/\n", ignored="*\n!src\nsrc/pkg\n!a.txt\n"),
    "archives": Case("""
        FROM BUSYBOX
        ADD plain.tar /plain
        ADD packed.gz /gz/
        ADD packed.bz2 /bz2/
        ADD packed.xz /xz/
        ADD fake.tar.gz a.txt /kept/
        COPY packed.gz /copied/
        """),
    "urls": Case("""
        FROM BUSYBOX
        ADD http://allowed.test/files/one.txt /fetched/
        ADD --chown=1000:1000 --chmod=755 http://allowed.test/two /named
        """),
    "stages": Case("""
        FROM BUSYBOX AS First
        RUN mkdir /out && echo 1 > /out/f && ln /out/f /out/g && ln -s f /out/l && chmod 700 /out/f
        FROM First AS second
        ENV INHERITED=yes
        RUN echo 2 > /two
        FROM second
        COPY --from=0 /out /copied
        COPY --from=second /two /out/f /files/
        """),
    "target": Case(
        """
        FROM BUSYBOX AS wanted
        RUN touch /wanted
        FROM wanted
        RUN exit 1
        """,
        target="wanted",
    ),
    "scratch": Case("""
        FROM BUSYBOX AS tools
        FROM scratch
        COPY --from=tools /bin/busybox /bin/sh
        RUN echo made > /made
        CMD ["/bin/sh"]
        """),
    "removals": Case("""
        FROM BUSYBOX
        COPY src /app
        RUN rm /bin/vi /app/x.log && rm -r /app/pkg && mkdir /app/pkg && touch /app/pkg/new
        RUN rm -r /app/empty && echo file > /app/empty && rm /app/main.py && mkdir /app/main.py
        RUN mv /app /moved && mv /home/agent /tmp/agent && rmdir /var
        """),
    "modes": Case("""
        FROM BUSYBOX
        RUN cd /var && touch s g p && chown 5:6 s && chmod 4755 s && chmod 2755 g && chmod 0 p && ln s h
        RUN cd /var && mkfifo fifo && mkdir -m 3775 shared && chgrp 9 shared && ln p /tmp/p
        RUN cd /var && chmod g-s g && touch shared/f && ln -s nowhere l && chown -h 3:4 l && stat -c %a s > seen
        """),  # noqa: E501
    "users": Case("""
        FROM BUSYBOX
        RUN echo extra:x:77:agent >> /etc/group
        USER agent
        RUN (id -u; id -G; echo $HOME) > /home/agent/id && mkdir /tmp/own
        USER 4321:99
        RUN (id -u; id -g) > /tmp/numbers && ! touch /etc/forbidden
        USER root
        RUN su agent -c 'touch /tmp/through-su'
        """),
    "folders": Case("""
        FROM BUSYBOX
        WORKDIR /a
        WORKDIR b/c
        ENV DIR=/from-variable
        RUN pwd > here
        COPY a.txt .
        COPY docs relative/
        WORKDIR $DIR
        RUN pwd > here; ls -A /tmp /root /usr /home > /listed
        """),
    "shells": Case(r"""
        FROM BUSYBOX
        RUN ["touch", "/exec form $HOME"]
        RUN echo one \
        # A comment within.
            two > /continued
        SHELL ["/bin/env", "MARK=set", "/bin/sh", "-ec"]
        run echo $MARK > /marked
        """),
    "escape": Case("""# escape=`
        FROM BUSYBOX
        RUN echo 'a\\b' `
            c > /joined
        """),
    "triggers": Case("""
        FROM BUSYBOX AS parent
        ONBUILD COPY a.txt /triggered/
        ONBUILD RUN echo ran > /triggered/ran
        FROM parent
        RUN ls /triggered > /seen
        ONBUILD RUN echo later
        """),
    "mounts": Case("""
        FROM BUSYBOX AS other
        RUN mkdir /made && echo made > /made/f
        FROM BUSYBOX
        RUN --mount=type=cache,target=/c echo cached > /c/f
        RUN --mount=type=cache,target=/c cp /c/f /from-cache
        RUN --mount=type=bind,source=docs,target=/b cat /b/r.md > /from-context && ! touch /b/x
        RUN --mount=type=bind,from=other,source=/made,target=/s cp /s/f /from-stage
        RUN --mount=type=tmpfs,target=/t touch /t/gone
        """),
    "heredocs": Case(
        """
        FROM BUSYBOX
        ARG WHO=world
        RUN <<EOF
        echo one > /script
        echo "$WHO" >> /script
        EOF
        RUN cat <<A > /first && cat <<-'B' > /second
        $WHO
        A
        \t$WHO
        \tB
        RUN <<EOF
        #!/bin/awk -f
        BEGIN { print "awk" > "/interpreted" }
        EOF
        COPY <<EOF /expanded
        "$WHO"
        EOF
        COPY --chmod=755 <<"tool" /var/
        $WHO
        tool
        """,
        for_buildah=r"""
        FROM BUSYBOX
        RUN printf 'one\nworld\n' > /script; echo world > /first; echo '$WHO' > /second
        RUN echo awk > /interpreted; echo '"world"' > /expanded
        RUN echo '$WHO' > /var/tool; chmod 755 /var/tool
        """,
    ),
    "newer-flags": Case(
        """
        FROM BUSYBOX
        COPY --link a.txt /linked/
        COPY --parents src/pkg/*.py ./src/./x.log **/y.log /parents/
        COPY --exclude=*.log --exclude=pkg --exclude=up --exclude=out src /without/
        COPY --chmod=u+x,go-r a.txt /symbolic
        """,
        for_buildah="""
        FROM BUSYBOX
        COPY a.txt /linked/
        COPY src/pkg /parents/src/pkg
        COPY src/x.log /parents/
        COPY src /without/
        COPY --chmod=700 a.txt /symbolic
        RUN chmod 750 /parents/src/pkg && cd /without && rm -r x.log pkg up out
        """,
    ),
    "scopes": Case(r"""
        ARG V=1.2
        ARG IMG=BUSYBOX
        FROM ${IMG} as base
        ARG V
        ENV V=${V:-0}
        ARG V=3
        ARG A=a
        ENV A=env
        ARG B=$A-b
        RUN echo $V $A $B > /v
        FROM base AS next
        ARG C
        RUN echo "$V|$A|${C-unset}" > /w
        ENV P="a \"q\" b" \
            # comment

            Q='single $V' \
            R=${NOPE:+x}y
        LABEL org.x.y="multi \
        line"
        """),
    "forms": Case(r"""
        FROM BUSYBOX
        RUN ["/bin/sh", "-c", "echo \"$HOME\" \\$x > /e"]
        RUN [ -d /tmp ] && echo yes > /y
        RUN echo 'a # b' > /h # trailing
        RUN echo "x << y" > /s; echo $((1<<4)) > /n; echo $(( 1 << 3 )) >> /n
        ENTRYPOINT exec top -b
        CMD ['single']
        """),
    "copy-all": Case("""
        FROM BUSYBOX
        WORKDIR /app
        COPY . .
        COPY ./ /again
        COPY src/up /one-link
        COPY src/. /dot/
        COPY ./src/ ../up
        ADD src /added
        """),
    "made-again": Case("""
        FROM BUSYBOX
        COPY src /app
        RUN rm -rf /app && mkdir -p /app/pkg && echo 1 > /app/pkg/mod.py
        RUN ls -R /app > /seen
        COPY src /b
        RUN mv /b/pkg /b/p2 && mkdir /b/pkg && mv /b /c && ln -s c /b
        RUN ls -R /c > /seen2; rm -rf /tmp && mkdir -m 1777 /tmp
        """),
    "set-id-links": Case("""
        FROM BUSYBOX
        RUN echo x > /s && chmod 4755 /s && echo y > /g && chgrp 5 /g && chmod 2755 /g
        RUN ln /s /s2 && stat -c '%a %h' /s /s2 /g > /seen
        RUN mv /g /g2 && cp -a /s /s3
        """),
    "engine-files": Case("""
        FROM BUSYBOX
        RUN echo '1.2.3.4 a' >> /etc/hosts && (sed -i s/a/b/ /etc/hosts || echo busy > /busy)
        RUN : > /etc/resolv.conf; echo hi > /dev/stderr; echo x > /dev/shm/x
        """),
    "owned-stages": Case("""
        FROM BUSYBOX AS b
        RUN mkdir -p /o/lib && echo 1 > /o/lib/l.so.1 && ln -s l.so.1 /o/lib/l.so
        RUN chown -R 5:6 /o && chmod 700 /o
        FROM BUSYBOX
        COPY --from=b /o /o
        COPY --from=b /o/lib/l.so.* /usr/lib/
        COPY --from=b --chown=agent /o/lib /home/agent/lib
        COPY --from=b o/lib/l.so.1 rel
        """),
    "apt": Case("""
        FROM DEBIAN
        RUN apt-get update && apt-get install -y jq sudo && rm -r /var/lib/apt/lists/* /var/log/*
        RUN useradd -m -G sudo dev && echo 'dev ALL=NOPASSWD: ALL' > /etc/sudoers.d/dev
        USER dev
        RUN sudo touch /by-sudo && echo '[7]' | jq '.[0]' > ~/seven
        """),
    "authorities": Case("""
        FROM DEBIAN
        RUN apt-get update && apt-get install -y --reinstall ca-certificates \\
            && update-ca-certificates --fresh && cp /etc/ssl/certs/ca-certificates.crt /copy.crt \\
            && ls /etc/ssl/certs /etc/apt/apt.conf.d | sha256sum > /names \\
            && rm -r /var/lib/apt/lists/* /var/log/*
        """),
}
