version: 1
mounts: [./data]
production: [db.corp.test]
