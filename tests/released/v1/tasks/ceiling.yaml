version: 1
network:
  allow: ["*.cdn.test", {host: api.test, methods: [GET], paths: [/v1/**]}]
  deny: [bad.cdn.test]
  budget: {requests: 5000}
  upstream: {extra_ca: ./ca.pem, proxy: "proxy.test:3128"}
setup:
  allow: [{host: index.test, preset: python-index}]
  deny: [other.test]
mounts: [./data]
sandbox:
  mounts: [{source: /srv/data, target: /data, writable: true}]
  workspace: [/srv/fixtures]
  rootfs: [/srv/systems]
  tools: [node]
grader: {source: [/srv/graders]}
mocks: {files: [/srv/replies], handlers: [./handler.py], forward: ["localhost:8000"]}
credentials: [{real_from_env: SAMPLE_KEY, use_at: [model.test]}]
production: [db.corp.test, 10.30.0.0/16, /srv/production]
shared: [paste.test]
waivers:
  - {finding: "egress.wide-rules:shop.test", reason: A sample., owner: Sample, expires: 2999-01-31}
