version: 1
alarms:
  - webhook: https://hooks.test/alarms
    secret_from_env: SAMPLE_SECRET
    extra_ca: ./ca.pem
    format: ocsf
    min_severity: critical
    heartbeat: 1m
  - webhook_from_env: SAMPLE_HOOK
  - {syslog: "tls://logs.test:6514", min_severity: notice}
  - file: /srv/alarms/é.jsonl
  - apprise: json://chat.test/room
  - apprise_from_env: SAMPLE_CHAT
