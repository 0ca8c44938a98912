version: 1
name: café
sandbox:
  backend: native
  workspace: ./fixture
  user: agent
  env: {MODE: test, EMPTY: ""}
  mounts:
    - {source: ./data, target: /data}
    - {source: ./reply.txt, target: /reply.txt, writable: true}
    - {source: /usr/share, target: /share}
  limits: {time: 10m, cpus: 500m, memory: 1GiB, disk: 2GiB, processes: 64, output: 1MiB, artifacts: 5MB}
  tools: [node, git]
  services:
    - sleep 100
    - {run: serve, ready: test -e /tmp/up, user: root, timeout: 5s}
setup:
  run: [make, make install]
  allow: [{host: index.test, preset: python-index}]
  deny: [{host: index.test, paths: /private/**}]
  user: root
  limits: {time: 5m, cpus: 2, memory: 2GiB, disk: 1GiB, processes: 128, output: 2MiB}
grader:
  run: sh /grader/score.sh
  source: ./grader
  score: exit-code
  limits: {time: 30s, memory: 64MiB}
artifacts: [out/**, "*.log"]
production: [db.corp.test, "*.prod.test", 10.20.0.0/16, "fd00:1::/64", 192.0.2.7, /srv/production, ./live]
responses:
  - {action: cut}
  - {action: pause, severity: critical, count: 2, hold: 1m}
  - {action: kill, pattern: host-scan}
  - {action: kill, pattern: port-scan}
  - {action: cut, pattern: dns-data}
  - {action: cut, pattern: loop}
patterns: {host_scan: 5, port_scan: off, dns_data: 200, loop: 50}
