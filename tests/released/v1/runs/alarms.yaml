version: 1
# Two of one kind, so that only its fingerprint can tell a flush which is which.
alarms:
  - webhook: http://127.0.0.1:18471/first
  - {webhook: "http://127.0.0.1:18471/second", format: ocsf}
